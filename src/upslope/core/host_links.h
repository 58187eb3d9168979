#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace upslope {

/// Messages between the processes of a job. No call blocks, and any thread may make them. Those from one rank under one
/// tag are received in the order sent.
class HostLinks {
 public:
  static constexpr int tags = 32768;
  static constexpr int any_rank = -1;

  /// Its bytes must outlive it. A receive that has not begun is withdrawn when this goes.
  class Request {
   public:
    virtual ~Request() = default;
    /// Messages move only while some request is asked. Throws where the link fails, or the two ends' sizes differ.
    virtual bool is_done() = 0;
  };

  virtual ~HostLinks() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual std::unique_ptr<Request> send(std::span<const std::byte> bytes, int peer, int tag) = 0;
  virtual std::unique_ptr<Request> receive(std::span<std::byte> bytes, int peer, int tag) = 0;
  /// The last call of every rank of a job that went well. This one blocks.
  virtual void close() = 0;
};

/// What the module that supplies the links exports, under the name `upslope_links`. Each works once in a process.
struct LinksModule {
  const char* build_id;
  /// Waits for the other ranks of the job that started this process.
  HostLinks& (*join)();
  /// Lets `ranks` processes on this host find each other while this one lives, with their files in `folder`. Gives the
  /// NAME=VALUE variables that each is to be started with.
  std::vector<std::vector<std::string>> (*host)(int ranks, const std::string& folder);
};

}  // namespace upslope

extern "C" [[gnu::visibility("default")]] const upslope::LinksModule upslope_links;
