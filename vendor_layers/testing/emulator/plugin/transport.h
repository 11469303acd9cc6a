// Messages between the ranks of one machine, over Unix sockets in Linux's abstract namespace.
// The kernel then does the hard parts: a wait sleeps, a dead peer reads as end of file, and
// nothing is left on disk or in /dev/shm however a rank exits.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "plugin.h"

namespace emulator {

class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();
  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

struct Message {
  enum Direction { kSend, kReceive };

  Direction direction;
  size_t peer;
  void* data;
  size_t bytes;
  std::string call;  // Travels ahead of the data, and must be the same at both ends.
};

// VENDOR_LAYERS_TIMEOUT. Read it on Python's thread, which may be changing the environment.
double TimeoutSeconds();

// Connections to every other member of a group. One thread at a time may use it.
class Communicator {
 public:
  // Blocks until every member has arrived.
  Communicator(std::string name, size_t rank, size_t size);

  const std::string& name() const { return name_; }
  size_t rank() const { return rank_; }
  size_t size() const { return turns_.size(); }

  // Moves all the messages at once. Those with the same peer and direction keep their order.
  void Exchange(const std::vector<Message>& messages, double seconds);

  // As on Ascend, neither a send nor a receive ends before the peer has begun the other.
  void Meet(const Message& transfer, double seconds);

 private:
  // Passed along ranks that each wait for the next. If it comes home, none ever will go on.
  struct Probe {
    size_t origin, stamp, turn, ranks;
  };

  void Complete(const std::vector<Message>& messages, double seconds, bool looks_for_ring);
  void LookForRing(size_t awaited);
  int Connection(size_t peer) const;
  int SideChannel(size_t peer) const { return sockets_[size() + peer].descriptor(); }

  std::string name_;
  size_t rank_;
  std::vector<size_t> turns_;    // How many transfers this rank has begun with each peer.
  size_t stamp_ = 0;             // And with all.
  std::vector<Socket> sockets_;  // One for data to each peer, and then one for probes to each.
};

}  // namespace emulator
