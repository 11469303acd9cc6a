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

namespace emulator {
namespace {

constexpr double kDefaultTimeoutSeconds = 600;  // As in settings.py.
constexpr double kSpinSeconds = 0.001;  // Waking a process takes longer than a small collective.
constexpr int kConnectRetryMs = 5;
constexpr int kLongestSleepMs = 1000;
constexpr int kProbeMs = 100;
constexpr const char* kHangs =
    ", which would hang on the card: only an XPU batches sends and receives, and only in "
    "batch_isend_irecv. Let one rank receive first and its peer send first.";

std::string Rank(size_t peer) { return "rank " + std::to_string(peer) + " of the group"; }

[[noreturn]] void FailWithErrno(const std::string& action) {
  Fail("could not " + action + ": " + std::strerror(errno) + ".");
}

class Deadline {
 public:
  explicit Deadline(double seconds) : seconds_(seconds) {}

  double elapsed() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  // Sleeps until a socket is ready or a while has passed. Fails once the time is up.
  void Wait(std::vector<pollfd> sockets, const std::string& awaited,
            int longest_ms = kLongestSleepMs) const {
    const double left = seconds_ - elapsed();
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
  Transfer(const Message& message, int descriptor, std::string own_call)
      : message_(message), descriptor_(descriptor), own_call_(std::move(own_call)) {
    std::snprintf(expected_.data(), expected_.size(), "%s", message.call.c_str());
    label_ = expected_;
  }

  bool done() const { return moved_ == label_.size() + message_.bytes; }
  std::pair<int, short> channel() const { return {descriptor_, sending() ? POLLOUT : POLLIN}; }
  std::string awaited() const { return Rank(message_.peer) + " in " + own_call_; }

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
        Fail(Rank(message_.peer) + " exited or failed before it finished " + own_call_ +
             ". Its log has the cause.");
      }
      moved_ += count;
      if (moved_ == label_.size() && label_ != expected_) FailForMismatch();
    }
  }

 private:
  [[noreturn]] void FailForMismatch() const {
    const std::string theirs(label_.data(), strnlen(label_.data(), label_.size()));
    const std::string verb = own_call_.substr(0, own_call_.find(' '));
    if ((verb == "send" || verb == "receive") && theirs.rfind(verb, 0) == 0) {
      Fail("this rank and " + Rank(message_.peer) + " both " + verb + " first" + kHangs);
    }
    Fail("this rank called " + own_call_ + " but " + Rank(message_.peer) + " called " + theirs +
         ". Every rank must make the same calls in the same order.");
  }

  bool sending() const { return message_.direction == Message::kSend; }

  const Message& message_;
  int descriptor_;
  std::string own_call_;
  std::array<char, 96> expected_{}, label_{};
  size_t moved_ = 0;
};

}  // namespace

double TimeoutSeconds() {
  const char* value = std::getenv("VENDOR_LAYERS_TIMEOUT");
  const double seconds = value ? std::atof(value) : 0;
  return seconds > 0 ? seconds : kDefaultTimeoutSeconds;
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
    : name_(std::move(name)), rank_(rank), turns_(size), sockets_(2 * size) {
  const Deadline deadline(TimeoutSeconds());
  const Socket listener = OpenSocket();
  if (bind(listener.descriptor(), Address(name_, rank).get(), sizeof(sockaddr_un)) != 0 ||
      listen(listener.descriptor(), 2 * size) != 0) {
    FailWithErrno("listen for the other ranks");
  }
  for (size_t peer = 0; peer < rank; ++peer) {
    for (const size_t first : {size_t{0}, size}) {
      const Socket& call = sockets_[first + peer] = Connect(Address(name_, peer), peer, deadline);
      const size_t slot = first + rank;
      if (send(call.descriptor(), &slot, sizeof slot, MSG_NOSIGNAL) != sizeof slot) {
        FailWithErrno("greet " + Rank(peer));
      }
    }
  }
  for (size_t missing = 2 * (size - rank - 1); missing > 0;) {
    const auto awaited = std::to_string((missing + 1) / 2) + " more of the group's ranks to join";
    deadline.Wait({{listener.descriptor(), POLLIN, 0}}, awaited);
    Socket caller(accept4(listener.descriptor(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (caller.descriptor() < 0 && errno != EAGAIN) FailWithErrno("accept a rank");
    if (caller.descriptor() < 0 || !IsSameUser(caller)) continue;
    size_t slot = 0;
    ssize_t count;
    while ((count = recv(caller.descriptor(), &slot, sizeof slot, 0)) < 0 && errno == EAGAIN) {
      deadline.Wait({{caller.descriptor(), POLLIN, 0}}, awaited);
    }
    if (count != sizeof slot || slot >= sockets_.size()) {
      Fail("a rank exited while it joined the group. Its log has the cause.");
    }
    sockets_[slot] = std::move(caller);
    --missing;
  }
}

int Communicator::Connection(size_t peer) const {
  if (peer >= size() || peer == rank_) {
    Fail(Rank(peer) + " is not a peer of rank " + std::to_string(rank_) + " among " +
         std::to_string(size()) + ". Name another member.");
  }
  if (sockets_[peer].descriptor() < 0) {
    Fail("an earlier collective failed, so this group cannot be used again. Restart the job.");
  }
  return sockets_[peer].descriptor();
}

void Communicator::Exchange(const std::vector<Message>& messages, double seconds) {
  Complete(messages, seconds, /*looks_for_ring=*/false);
}

void Communicator::Meet(const Message& transfer, double seconds) {
  const bool sends = transfer.direction == Message::kSend;
  const std::string send = "send" + transfer.call, receive = "receive" + transfer.call;
  Connection(transfer.peer);
  ++turns_[transfer.peer];
  ++stamp_;
  Complete({{Message::kSend, transfer.peer, nullptr, 0, sends ? send : receive},
            {Message::kReceive, transfer.peer, nullptr, 0, sends ? receive : send}},
           seconds, /*looks_for_ring=*/true);
  Exchange({{transfer.direction, transfer.peer, transfer.data, transfer.bytes, send}}, seconds);
}

void Communicator::Complete(const std::vector<Message>& messages, double seconds,
                            bool looks_for_ring) {
  std::vector<Transfer> transfers;
  for (const Message& message : messages) {
    transfers.emplace_back(message, Connection(message.peer), messages.front().call);
  }
  const Deadline deadline(seconds);
  try {
    for (int probes = 1;;) {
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
      if (looks_for_ring && deadline.elapsed() * 1000 >= probes * kProbeMs) {
        ++probes;
        LookForRing(messages.front().peer);
      }
      deadline.Wait(sockets, pending->awaited(), looks_for_ring ? kProbeMs : kLongestSleepMs);
    }
  } catch (const std::exception&) {
    // The streams stopped in mid-message. Closing them also fails the peers without delay.
    for (Socket& socket : sockets_) socket = Socket();
    throw;
  }
}

void Communicator::LookForRing(size_t awaited) {
  const auto pass_on = [&](Probe probe) {
    probe.turn = turns_[awaited];
    ++probe.ranks;
    send(SideChannel(awaited), &probe, sizeof probe, MSG_NOSIGNAL);  // If lost, another follows.
  };
  pass_on({rank_, stamp_});
  for (size_t peer = 0; peer < size(); ++peer) {
    Probe probe;
    while (peer != rank_ && recv(SideChannel(peer), &probe, sizeof probe, 0) == sizeof probe) {
      if (probe.turn <= turns_[peer]) continue;  // That peer no longer waits for this rank.
      if (probe.origin == rank_ && probe.stamp == stamp_) {
        Fail(std::to_string(probe.ranks) + " ranks in a ring each wait for the next" + kHangs);
      }
      if (probe.ranks < size()) pass_on(probe);
    }
  }
}

}  // namespace emulator
