#include "transport.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <set>
#include <utility>

#include "paddle/common/enforce.h"

namespace emulator {
namespace {

constexpr double kDefaultTimeoutSeconds = 600;  // As in settings.py.
constexpr double kSpinSeconds = 0.001;  // Waking a process takes longer than a small collective.
constexpr int kConnectRetryMs = 5;
constexpr int kLongestSleepMs = 1000;

std::string Rank(size_t peer) { return "rank " + std::to_string(peer) + " of the group"; }

[[noreturn]] void FailWithErrno(const std::string& action) {
  Fail("could not " + action + ": " + std::strerror(errno) + ".");
}

class Deadline {
 public:
  Deadline() {
    const char* value = std::getenv("VENDOR_LAYERS_TIMEOUT");
    const double seconds = value ? std::atof(value) : 0;
    seconds_ = seconds > 0 ? seconds : kDefaultTimeoutSeconds;
  }

  // Sleeps until a socket is ready or a while has passed. Fails once the time is up.
  void Wait(std::vector<pollfd> sockets, const std::string& awaited,
            int longest_ms = kLongestSleepMs) const {
    const double left = seconds_ - std::chrono::duration<double>(Clock::now() - start_).count();
    if (left <= 0) {
      char seconds[32];
      std::snprintf(seconds, sizeof seconds, "%g", seconds_);
      Fail(std::string("waited ") + seconds + " s for " + awaited +
           ". Check that every rank makes the same calls, or raise VENDOR_LAYERS_TIMEOUT.");
    }
    const bool spins = seconds_ - left < kSpinSeconds;
    if (spins) sched_yield();
    const int sleep_ms = spins ? 0 : std::min<double>(left * 1000 + 1, longest_ms);
    if (poll(sockets.data(), sockets.size(), sleep_ms) < 0 && errno != EINTR) {
      FailWithErrno("wait for " + awaited);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
  double seconds_;
};

class Address {
 public:
  Address(const std::string& group, size_t rank) {
    address_.sun_family = AF_UNIX;
    // The leading zero byte selects the abstract namespace.
    std::snprintf(address_.sun_path + 1, sizeof address_.sun_path - 1, "%s-%zu", group.c_str(),
                  rank);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }

 private:
  sockaddr_un address_{};
};

Socket OpenSocket() {
  Socket opened(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (opened.descriptor() < 0) FailWithErrno("open a socket");
  return opened;
}

// Abstract sockets have no file permissions to keep other users out.
bool IsSameUser(const Socket& connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

Socket Connect(const Address& address, size_t peer, const Deadline& deadline) {
  while (true) {
    Socket connection = OpenSocket();
    if (connect(connection.descriptor(), address.get(), sizeof(sockaddr_un)) == 0) {
      if (!IsSameUser(connection)) Fail("another user holds the address of " + Rank(peer) + ".");
      return connection;
    }
    if (errno != ECONNREFUSED && errno != EAGAIN) FailWithErrno("connect to " + Rank(peer));
    deadline.Wait({}, Rank(peer) + " to join", kConnectRetryMs);
  }
}

// A message on its way: a label of fixed size, then the data.
class Transfer {
 public:
  explicit Transfer(const Message& message)
      : message_(message), descriptor_(message.communicator->Connection(message.peer)) {
    std::snprintf(expected_.data(), expected_.size(), "%s", message.call.c_str());
    label_ = expected_;
  }

  bool done() const { return moved_ == label_.size() + message_.bytes; }
  std::pair<int, short> channel() const { return {descriptor_, sending() ? POLLOUT : POLLIN}; }
  std::string awaited() const { return Rank(message_.peer) + " in " + message_.call; }

  // Moves as much as it can without blocking.
  void Advance() {
    while (!done()) {
      const bool in_label = moved_ < label_.size();
      char* next = in_label ? label_.data() + moved_
                            : static_cast<char*>(message_.data) + (moved_ - label_.size());
      const size_t left = label_.size() + (in_label ? 0 : message_.bytes) - moved_;
      const ssize_t count = sending() ? send(descriptor_, next, left, MSG_NOSIGNAL)
                                      : recv(descriptor_, next, left, 0);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
      if (count <= 0) {
        Fail(Rank(message_.peer) + " exited or failed before it finished " + message_.call +
             ". Its log has the cause.");
      }
      moved_ += count;
      if (moved_ == label_.size() && label_ != expected_) {
        Fail("this rank called " + message_.call + " but " + Rank(message_.peer) + " called " +
             std::string(label_.data(), strnlen(label_.data(), label_.size())) +
             ". Every rank must make the same calls in the same order.");
      }
    }
  }

 private:
  bool sending() const { return message_.direction == Message::kSend; }

  const Message& message_;
  int descriptor_;
  std::array<char, 96> expected_{}, label_{};
  size_t moved_ = 0;
};

void Complete(std::vector<Transfer> transfers) {
  const Deadline deadline;
  while (true) {
    std::set<std::pair<int, short>> blocked;
    std::vector<pollfd> sockets;
    const Transfer* pending = nullptr;
    for (Transfer& transfer : transfers) {
      if (blocked.count(transfer.channel())) continue;
      transfer.Advance();
      if (transfer.done()) continue;
      blocked.insert(transfer.channel());
      sockets.push_back({transfer.channel().first, transfer.channel().second, 0});
      pending = &transfer;
    }
    if (!pending) return;
    deadline.Wait(sockets, pending->awaited());
  }
}

}  // namespace

void Fail(const std::string& message) {
  // Paddle's bindings abort the process on any exception type but their own.
  PADDLE_THROW(common::errors::PreconditionNotMet("Emulated device: %s", message));
}

Socket::Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

// Each rank calls the lower ranks and says who it is, then answers the higher ones.
Communicator::Communicator(std::string name, size_t rank, size_t size)
    : name_(std::move(name)), rank_(rank), peers_(size) {
  const Deadline deadline;
  const Socket listener = OpenSocket();
  if (bind(listener.descriptor(), Address(name_, rank).get(), sizeof(sockaddr_un)) != 0 ||
      listen(listener.descriptor(), size) != 0) {
    FailWithErrno("listen for the other ranks");
  }
  for (size_t peer = 0; peer < rank; ++peer) {
    peers_[peer] = Connect(Address(name_, peer), peer, deadline);
    if (send(Connection(peer), &rank, sizeof rank, MSG_NOSIGNAL) != sizeof rank) {
      FailWithErrno("greet " + Rank(peer));
    }
  }
  for (size_t missing = size - rank - 1; missing > 0;) {
    const std::string awaited = std::to_string(missing) + " more of the group's ranks to join";
    deadline.Wait({{listener.descriptor(), POLLIN, 0}}, awaited);
    Socket caller(accept4(listener.descriptor(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (caller.descriptor() < 0 && errno != EAGAIN) FailWithErrno("accept a rank");
    if (caller.descriptor() < 0 || !IsSameUser(caller)) continue;
    size_t peer = 0;
    ssize_t count;
    while ((count = recv(caller.descriptor(), &peer, sizeof peer, 0)) < 0 && errno == EAGAIN) {
      deadline.Wait({{caller.descriptor(), POLLIN, 0}}, awaited);
    }
    if (count != sizeof peer || peer >= size) {
      Fail("a rank exited while it joined the group. Its log has the cause.");
    }
    peers_[peer] = std::move(caller);
    --missing;
  }
}

int Communicator::Connection(size_t peer) const {
  if (peer >= size() || peer == rank_) {
    Fail(Rank(peer) + " is not a peer of rank " + std::to_string(rank_) + " among " +
         std::to_string(size()) + ". Name another member.");
  }
  if (peers_[peer].descriptor() < 0) {
    Fail("an earlier collective failed, so this group cannot be used again. Restart the job.");
  }
  return peers_[peer].descriptor();
}

void Communicator::Disconnect() {
  for (Socket& peer : peers_) peer = Socket();
}

void Exchange(const std::vector<Message>& messages) {
  std::vector<Transfer> transfers(messages.begin(), messages.end());
  try {
    Complete(std::move(transfers));
  } catch (const std::exception&) {
    // The streams stopped in mid-message. Closing them also fails the peers without delay.
    for (const Message& message : messages) message.communicator->Disconnect();
    throw;
  }
}

}  // namespace emulator
