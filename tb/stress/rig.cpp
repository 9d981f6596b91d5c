// The watched accelerator on a hostile memory, with a moody control master, behind a C interface.
//
// The build defines BUS_BYTES, RESET_PIN, RESET_LEVEL and EACH_PORT(X), which calls X with the
// number of each memory port. Buses are numbered as the ports are, and the control port comes last.

#include "Vtop.h"
#include "hostile_memory.h"
#include "verilated.h"
#if VM_COVERAGE
#include "verilated_cov.h"
#endif
#if VM_TRACE
#include "verilated_fst_c.h"
#endif

namespace {

using namespace stress;

constexpr int CONTROL_PATIENCE_CYCLES = 100000;
constexpr int TICKS_PER_CYCLE = 10;
constexpr int64_t NO_ANSWER = -1;

#define EACH_PIN(X, n)                                                                        \
  X(n, arvalid) X(n, arready) X(n, araddr) X(n, arlen) X(n, rvalid) X(n, rready) X(n, rdata)  \
  X(n, rresp) X(n, rlast) X(n, awvalid) X(n, awready) X(n, awaddr) X(n, awlen) X(n, wvalid)   \
  X(n, wready) X(n, wdata) X(n, wstrb) X(n, bvalid) X(n, bready) X(n, bresp) X(n, rid)        \
  X(n, bid) X(n, broken) X(n, idle)
#define DECLARE(n, pin) decltype(Vtop::m_axi_0_##pin) pin;
#define BIND(n, pin) top.m_axi_##n##_##pin,
#define PINS_OF(n) Pins{EACH_PIN(BIND, n)},
#define CONTROL(pin) top.s_axi_control_##pin

struct Pins {
  EACH_PIN(DECLARE, 0)
};

// Laid out as rig.py reads it.
struct Report {
  uint64_t now;
  uint64_t broken, broken_bus, broken_cycle;  // The first breach of an AXI rule.
  uint64_t idle;                              // No memory port has anything open.
  uint64_t idle_at_interrupt;                 // The same, as `interrupt` last rose.
  uint64_t interrupt;
};

struct Context : VerilatedContext {
  Context(int seed, const char* plusarg) {
    threads(1);
    traceEverOn(VM_TRACE);
    commandArgs(1, &plusarg);
    randReset(2);  // RAMs start with random contents.
    randSeed(seed);
  }
};

struct Rig {
  Context context;
  Vtop top{&context, ""};
  Random random;
  Dram dram;
  std::vector<Pins> pins{EACH_PORT(PINS_OF)};
  std::vector<HostilePort<Pins>> ports;
  std::array<Channel, CHANNELS> control;
  Report report{};
#if VM_TRACE
  VerilatedFstC waves;
#endif

  Rig(int seed, const char* plusarg) : context(seed, plusarg), random(seed) {
    for (Pins& port : pins) {
      port.rid = port.bid = 0;
      ports.emplace_back(port, dram, random).reset();
    }
    CONTROL(arvalid) = CONTROL(awvalid) = CONTROL(wvalid) = 0;
    top.aclk = 0;
    top.eval();  // Until then, the outputs are noise.
  }

  void settle(int level) {
    top.aclk = level;
    top.eval();
#if VM_TRACE
    if (waves.isOpen()) waves.dump(report.now * TICKS_PER_CYCLE + level * TICKS_PER_CYCLE / 2);
#endif
  }

  void note(uint64_t broken, uint64_t bus) {
    if (!broken || report.broken) return;
    report.broken = broken, report.broken_bus = bus, report.broken_cycle = report.now;
  }

  void cycle() {
    for (auto& port : ports) port.cycle(report.now);
    settle(0);
    report.idle = true;
    for (size_t bus = 0; bus < pins.size(); ++bus) {
      note(pins[bus].broken, bus);
      report.idle &= pins[bus].idle;
    }
    note(CONTROL(broken), pins.size());
    if (top.__SYM__interrupt && !report.interrupt) report.idle_at_interrupt = report.idle;
    report.interrupt = top.__SYM__interrupt;
    settle(1);
    ++report.now;
  }

  void reset(int cycles) {
    top.RESET_PIN = RESET_LEVEL;
    while (cycles--) {
      cycle();
      for (auto& port : ports) port.reset();
    }
    top.RESET_PIN = !RESET_LEVEL;
    for (auto& port : ports) port.reset();
    cycle();
  }

  // One channel of a request. Until it is offered, and once it is taken, its payload is rubbish.
  struct Request {
    ChannelName name;
    CData &valid, &ready;
    bool due;
  };

  // Gives the response above the data.
  int64_t transact(bool writes, uint32_t offset, uint32_t value, uint8_t strobes) {
    Request requests[] = {{AR, CONTROL(arvalid), CONTROL(arready), !writes},
                          {AW, CONTROL(awvalid), CONTROL(awready), writes},
                          {W, CONTROL(wvalid), CONTROL(wready), writes}};
    for (int waited = 0; waited < CONTROL_PATIENCE_CYCLES; ++waited) {
      for (Request& request : requests) {
        request.valid |= request.due && control[request.name].flows(random);
        request.due &= !(request.valid && request.ready);
      }
      CONTROL(araddr) = CONTROL(arvalid) ? offset : random() % 0x100;
      CONTROL(awaddr) = CONTROL(awvalid) ? offset : random() % 0x100;
      CONTROL(wdata) = CONTROL(wvalid) ? value : random();
      CONTROL(wstrb) = CONTROL(wvalid) ? strobes : random() % 0x10;
      CONTROL(rready) = control[R].flows(random) && (CONTROL(rvalid) || !control[R].temper.lazy);
      CONTROL(bready) = control[B].flows(random) && (CONTROL(bvalid) || !control[B].temper.lazy);
      const bool over = writes ? CONTROL(bvalid) && CONTROL(bready)
                               : CONTROL(rvalid) && CONTROL(rready);
      const int64_t response = writes ? CONTROL(bresp) : CONTROL(rresp);
      const int64_t answer = response << 32 | (writes ? 0 : CONTROL(rdata));
      cycle();
      for (Request& request : requests) request.valid &= request.due;
      if (over) return answer;
    }
    return NO_ANSWER;
  }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// `waves` may be null. The rig has yet to be reset.
Rig* rig_open(int seed, const char* plusarg, const char* waves) {
  Rig* rig = new Rig(seed, plusarg);
#if VM_TRACE
  if (waves) rig->top.trace(&rig->waves, 0), rig->waves.open(waves);
#endif
  return rig;
}

// `coverage` may be null.
void rig_close(Rig* rig, const char* coverage) {
  Verilated::threadContextp(&rig->context);
#if VM_COVERAGE
  if (coverage) rig->context.coveragep()->write(coverage);
#endif
  delete rig;
}

Report* rig_report(Rig* rig) { return &rig->report; }

// Those of each bus in turn. The control master takes only the tempers.
void rig_set_habits(Rig* rig, const Habits* habits) {
  for (auto& port : rig->ports) port.set_habits(*habits++);
  for (int name = 0; name < CHANNELS; ++name) rig->control[name].temper = habits->tempers[name];
}

void rig_attach(Rig* rig, uint8_t* bytes, uint64_t base, uint64_t size_bytes) {
  rig->dram = {bytes, base, size_bytes};
}

void rig_spoil(Rig* rig, uint64_t beat, int response) {
  rig->dram.bad_beat = beat, rig->dram.bad_response = Response(response);
}

void rig_silence(Rig* rig, int port, int channel, int silent) {
  rig->ports[port].channels[channel].silent = silent;
}

// Bursts, read beats and written beats.
void rig_traffic(Rig* rig, int port, uint64_t* counts) {
  const auto& counted = rig->ports[port];
  counts[0] = counted.bursts, counts[1] = counted.read_beats, counts[2] = counted.write_beats;
}

void rig_reset(Rig* rig, int cycles) { rig->reset(cycles); }

void rig_run(Rig* rig, uint64_t cycles, int until_interrupt) {
  while (cycles-- && !rig->report.broken) {
    rig->cycle();
    if (until_interrupt && rig->report.interrupt) break;
  }
}

int64_t rig_access(Rig* rig, int writes, uint32_t offset, uint32_t value, int strobes) {
  return rig->transact(writes, offset, value, strobes);
}

}  // extern "C"
#pragma GCC visibility pop
