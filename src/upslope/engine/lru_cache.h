#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>

namespace upslope {

/// Values by name. Where their costs add up to more than a limit, the least recently used ones go.
template <class Value>
class LruCache {
 public:
  explicit LruCache(size_t limit) : limit_(limit) {}

  std::optional<Value> find(const std::string& key) {
    const auto found = places_.find(key);
    if (found == places_.end()) return std::nullopt;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  void add(const std::string& key, Value value, size_t cost) {
    if (const auto found = places_.find(key); found != places_.end()) remove(found->second);
    if (cost > limit_) return;
    while (total_ + cost > limit_) remove(std::prev(entries_.end()));
    entries_.push_front({key, std::move(value), cost});
    places_[key] = entries_.begin();
    total_ += cost;
  }

 private:
  struct Entry {
    std::string key;
    Value value;
    size_t cost;
  };
  using Place = typename std::list<Entry>::iterator;

  void remove(Place place) {
    total_ -= place->cost;
    places_.erase(place->key);
    entries_.erase(place);
  }

  size_t limit_;
  size_t total_ = 0;
  std::list<Entry> entries_;  // The most recently used comes first.
  std::map<std::string, Place> places_;
};

}  // namespace upslope
