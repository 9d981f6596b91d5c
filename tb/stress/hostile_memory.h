// An AXI4 slave that takes every liberty that the protocol allows, as its weather tells it to.
//
// The build defines BUS_BYTES. Pins is a struct of references to one port of the model.

#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

namespace stress {

enum Response { OKAY = 0, SLVERR = 2, DECERR = 3 };
enum ChannelName { AR, R, AW, W, B, CHANNELS };

// These two are laid out as weather.py packs them.
struct Temper {
  int64_t stall_percent;  // In every other phase. Those between flow freely.
  int64_t phase_cycles;   // The longest phase.
  int64_t lazy;           // READY waits for VALID.
};

struct Habits {
  int64_t latency_cycles;  // The longest, of each burst.
  int64_t depth;           // The bursts that it takes in each direction.
  int64_t reads_early;     // A read sees the memory as it was when the address came.
  int64_t writes_late;     // A write lands only as its response is offered.
  std::array<Temper, CHANNELS> tempers;
};

using Random = std::minstd_rand;
using Beat = std::array<uint8_t, BUS_BYTES>;

class Channel {
 public:
  Temper temper{0, 1, 0};
  bool silent = false;

  // Call it once a cycle.
  bool flows(Random& random) {
    if (!temper.stall_percent) return !silent;
    if (--left_ < 0) {
      left_ = random() % temper.phase_cycles;
      stalling_ = !stalling_;
    }
    return !silent && !(stalling_ && int64_t(random() % 100) < temper.stall_percent);
  }

 private:
  int64_t left_ = 0;
  bool stalling_ = false;
};

struct Dram {
  uint8_t* bytes = nullptr;
  uint64_t base = 0, size_bytes = 0;
  uint64_t bad_beat = 0;
  Response bad_response = OKAY;

  Response answer(uint64_t address) const {
    if (address - base >= size_bytes) return DECERR;
    return address == bad_beat ? bad_response : OKAY;
  }

  uint8_t* at(uint64_t address) const { return bytes + (address - base); }
};

template <class Pins>
class HostilePort {
 public:
  std::array<Channel, CHANNELS> channels;
  uint64_t bursts = 0, read_beats = 0, write_beats = 0;

  HostilePort(Pins pins, Dram& dram, Random& random) : p_(pins), dram_(dram), random_(random) {}

  void set_habits(const Habits& habits) {
    habits_ = habits;
    for (int name = 0; name < CHANNELS; ++name) channels[name].temper = habits.tempers[name];
  }

  void reset() {
    reads_.clear(), writes_.clear(), answers_.clear(), data_.clear();
    p_.rvalid = p_.bvalid = holds_r_ = holds_b_ = false;
  }

  // Given the master's pins in this cycle, drive the slave's, and complete the handshakes.
  void cycle(uint64_t now) {
    offer_read_data(now);
    offer_response(now);
    take_read_address(now);
    take_write(now);
  }

 private:
  struct Moved {
    Beat data;
    uint64_t strobes;  // Of a write.
    Response response;  // Of a read.
  };
  struct Burst {
    uint64_t address, due;
    unsigned count;
    std::deque<Moved> beats;
    Response response;
  };

  bool flows(ChannelName name) { return channels[name].flows(random_); }
  bool lazy(ChannelName name) const { return channels[name].temper.lazy; }
  uint64_t latency() { return random_() % (habits_.latency_cycles + 1); }

  Moved look(uint64_t address) {
    Moved beat{{}, 0, dram_.answer(address)};
    if (beat.response == OKAY) {
      std::memcpy(beat.data.data(), dram_.at(address), BUS_BYTES);
    } else {
      beat.data.fill(random_());
    }
    return beat;
  }

  void take_read_address(uint64_t now) {
    const bool room = int64_t(reads_.size()) < habits_.depth;
    p_.arready = flows(AR) && room && (p_.arvalid || !lazy(AR));
    if (!p_.arvalid || !p_.arready) return;
    Burst burst{p_.araddr, now + latency(), p_.arlen + 1u, {}, OKAY};
    for (unsigned beat = 0; habits_.reads_early && beat < burst.count; ++beat) {
      burst.beats.push_back(look(burst.address + beat * BUS_BYTES));
    }
    reads_.push_back(burst);
    ++bursts;
  }

  void offer_read_data(uint64_t now) {
    const bool may = flows(R);
    if (!holds_r_) {
      p_.rvalid = may && !reads_.empty() && reads_.front().due <= now;
      if (!p_.rvalid) {  // The payload means nothing, so it is rubbish.
        const auto rubbish = random_();
        std::memset(&p_.rdata, rubbish, BUS_BYTES);
        p_.rresp = rubbish >> 8 & 3, p_.rlast = rubbish >> 10 & 1;
        return;
      }
      const Burst& burst = reads_.front();
      const Moved beat = burst.beats.empty() ? look(burst.address) : burst.beats.front();
      std::memcpy(&p_.rdata, beat.data.data(), BUS_BYTES);
      p_.rresp = beat.response, p_.rlast = burst.count == 1;
    }
    if ((holds_r_ = !p_.rready)) return;
    Burst& burst = reads_.front();
    if (!burst.beats.empty()) burst.beats.pop_front();
    burst.address += BUS_BYTES;
    if (--burst.count == 0) reads_.pop_front();
    ++read_beats;
  }

  // A lazy AW waits for data, and a lazy W for its address. Otherwise either may come first.
  void take_write(uint64_t now) {
    const bool room = int64_t(writes_.size() + answers_.size()) < habits_.depth;
    p_.awready = flows(AW) && room && (!lazy(AW) || (p_.awvalid && (p_.wvalid || !data_.empty())));
    p_.wready = flows(W) && (!lazy(W) || (p_.wvalid && !writes_.empty()));
    if (p_.awvalid && p_.awready) {
      writes_.push_back({p_.awaddr, 0, p_.awlen + 1u, {}, OKAY});
      ++bursts;
    }
    if (p_.wvalid && p_.wready) {
      data_.push_back({{}, p_.wstrb, OKAY});
      std::memcpy(data_.back().data.data(), &p_.wdata, BUS_BYTES);
      ++write_beats;
    }
    if (writes_.empty() || data_.size() < writes_.front().count) return;
    Burst burst = writes_.front();
    writes_.pop_front();
    burst.beats.assign(data_.begin(), data_.begin() + burst.count);
    data_.erase(data_.begin(), data_.begin() + burst.count);
    burst.due = now + latency();
    if (!habits_.writes_late) land(burst);
    answers_.push_back(burst);
  }

  void land(Burst& burst) {
    for (; !burst.beats.empty(); burst.beats.pop_front(), burst.address += BUS_BYTES) {
      const Moved& beat = burst.beats.front();
      const Response response = dram_.answer(burst.address);
      if (response != OKAY) burst.response = response;
      for (unsigned lane = 0; response == OKAY && lane < BUS_BYTES; ++lane) {
        if (beat.strobes >> lane & 1) dram_.at(burst.address)[lane] = beat.data[lane];
      }
    }
  }

  void offer_response(uint64_t now) {
    const bool may = flows(B);
    if (!holds_b_) {
      p_.bvalid = may && !answers_.empty() && answers_.front().due <= now;
      p_.bresp = random_() >> 8 & 3;
      if (!p_.bvalid) return;
      land(answers_.front());
      p_.bresp = answers_.front().response;
    }
    if (!(holds_b_ = !p_.bready)) answers_.pop_front();
  }

  Pins p_;
  Dram& dram_;
  Random& random_;
  Habits habits_{};
  std::deque<Burst> reads_, writes_, answers_;
  std::deque<Moved> data_;
  bool holds_r_ = false, holds_b_ = false;
};

}  // namespace stress
