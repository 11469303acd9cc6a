// Messages between the ranks of one machine, over Unix sockets in Linux's abstract namespace.
// The kernel then does the hard parts: a wait sleeps, a dead peer reads as end of file, and
// nothing is left on disk or in /dev/shm however a rank exits.
//
// Failures are exceptions. Paddle passes their text on to Python, which a C_Status cannot carry.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace emulator {

[[noreturn]] void Fail(const std::string& message);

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

// One connection to every other member of a group.
class Communicator {
 public:
  // Blocks until every member has arrived.
  Communicator(std::string name, size_t rank, size_t size);

  const std::string& name() const { return name_; }
  size_t rank() const { return rank_; }
  size_t size() const { return peers_.size(); }
  int Connection(size_t peer) const;
  void Disconnect();

 private:
  std::string name_;
  size_t rank_;
  std::vector<Socket> peers_;
};

struct Message {
  enum Direction { kSend, kReceive };

  Direction direction;
  Communicator* communicator;
  size_t peer;
  void* data;
  size_t bytes;
  std::string call;  // Travels ahead of the data, and must be the same at both ends.
};

// Moves all the messages at once, so that no order of sends and receives can deadlock.
// Messages with the same peer and direction keep their order.
void Exchange(const std::vector<Message>& messages);

}  // namespace emulator
