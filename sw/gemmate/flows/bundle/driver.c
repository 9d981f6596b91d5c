/* Loading and job control. Written by `gemmate compile --bundle`. */

#include "gemmate_driver.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Descriptors and arrays are little-endian, and so must the processor be."
#endif

#define EVENTS (GEMMATE_IRQ_STATUS_DONE_MASK | GEMMATE_IRQ_STATUS_TIMEOUT_MASK)
#define STOP_MICROSECONDS 100000u /* For an aborted job's open bursts to end. */

const char *gemmate_explain(gemmate_result result) {
  switch (result) {
    case GEMMATE_OK: return "no error";
    case GEMMATE_ERROR_MAGIC: return "no accelerator here: the magic register is wrong";
    case GEMMATE_ERROR_FINGERPRINT: return "the hardware is from another config or release";
    case GEMMATE_ERROR_SIZE: return "the memory is too small for the model";
    case GEMMATE_ERROR_ALIGNMENT: return "the memory's pointer or bus address is misaligned";
    case GEMMATE_ERROR_ADDRESS: return "the memory ends beyond the config's address_bits";
    case GEMMATE_ERROR_IMAGE: return "the image is damaged, or is another model's";
    case GEMMATE_ERROR_ARGUMENT: return "a wrong index or size, a NaN or infinity, or no model";
    case GEMMATE_ERROR_PLATFORM: return "the platform failed";
    case GEMMATE_ERROR_FAULT: return "the job stopped on a fault";
    case GEMMATE_ERROR_TIMEOUT: return "the job took too long, and was aborted";
    case GEMMATE_ERROR_BUSY: return "a job cannot stop: the memory does not answer it";
    case GEMMATE_ERROR_MISMATCH: return "an output differs from the expected one";
  }
  return "not a result";
}

static uint32_t get(const gemmate_job *job, uint32_t offset) {
  return job->platform_.read(job->platform_.context, offset);
}

static void put(const gemmate_job *job, uint32_t offset, uint32_t value) {
  job->platform_.write(job->platform_.context, offset, value);
}

static int flush(const gemmate_job *job, uint32_t start, uint32_t stop) {
  if (start >= stop) return 0;
  return job->platform_.flush(job->platform_.context, job->memory_ + start, stop - start);
}

static int invalidate(const gemmate_job *job, uint32_t start, uint32_t stop) {
  if (start >= stop) return 0;
  return job->platform_.invalidate(job->platform_.context, job->memory_ + start, stop - start);
}

/* Spend some of the time that is left. Returns 0 if there was none. */
static int spend(const gemmate_job *job, uint32_t *left_microseconds) {
  if (!*left_microseconds) return 0;
  uint32_t passed = job->platform_.wait(job->platform_.context, *left_microseconds);
  if (!passed) passed = 1;
  *left_microseconds -= passed < *left_microseconds ? passed : *left_microseconds;
  return 1;
}

/* Abort a core's jobs and clear its faults. Returns 0 if the memory leaves a burst open. */
static int settle_bank(const gemmate_job *job, uint32_t bank, uint32_t *left_microseconds) {
  /* A turn for each waiting job, the running one, a fault, and nothing. */
  for (int turn = 0; turn < GEMMATE_JOB_QUEUE_DEPTH + 3; ++turn) {
    if (!(get(job, bank + GEMMATE_REG_STATUS) & ~GEMMATE_STATUS_LENT_MASK)) {
      put(job, bank + GEMMATE_REG_IRQ_STATUS, EVENTS);
      return 1;
    }
    put(job, bank + GEMMATE_REG_COMMAND,
        GEMMATE_COMMAND_ABORT_MASK | GEMMATE_COMMAND_CLEAR_MASK |
            GEMMATE_COMMAND_CLEAR_REFUSED_MASK);
    for (;;) {
      put(job, bank + GEMMATE_REG_IRQ_STATUS, EVENTS);
      const uint32_t status = get(job, bank + GEMMATE_REG_STATUS);
      if (status & GEMMATE_STATUS_FAULT_MASK || !(status & GEMMATE_STATUS_BUSY_MASK)) break;
      if (!spend(job, left_microseconds)) return 0;
    }
  }
  return 0;
}

/* The first core goes first, since it may have borrowed the others. */
static int settle(const gemmate_job *job) {
  uint32_t left_microseconds = STOP_MICROSECONDS;
  for (uint32_t core = 0; core < GEMMATE_CONFIG_CORES; ++core)
    if (!settle_bank(job, core * GEMMATE_BANK_BYTES, &left_microseconds)) return 0;
  return 1;
}

static uint32_t adler32(const uint8_t *bytes, uint32_t count) {
  uint32_t low = 1, high = 0;
  while (count) {
    uint32_t run = count < 4096 ? count : 4096; /* Too short for the sums to wrap. */
    for (count -= run; run; --run) high += low += *bytes++;
    low %= 65521;
    high %= 65521;
  }
  return high << 16 | low;
}

static gemmate_result check_memory(const gemmate_memory *memory, uint32_t needed_bytes) {
  const uint64_t last = UINT64_MAX >> (64 - GEMMATE_CONFIG_ADDRESS_BITS);
  if (!memory->pointer || memory->size_bytes < needed_bytes) return GEMMATE_ERROR_SIZE;
  if (((uintptr_t)memory->pointer | memory->bus_address) % GEMMATE_JOB_ALIGN_BYTES)
    return GEMMATE_ERROR_ALIGNMENT;
  if (memory->bus_address > last - (needed_bytes - 1)) return GEMMATE_ERROR_ADDRESS;
  return GEMMATE_OK;
}

static void describe(const gemmate_job *job, const gemmate_model *model) {
  gemmate_descriptor descriptor;
  memset(&descriptor, 0, sizeof descriptor);
  descriptor.version = GEMMATE_DESCRIPTOR_VERSION;
  descriptor.fingerprint = GEMMATE_FINGERPRINT;
  descriptor.code_address = job->bus_address_ + model->streams_[0][0];
  descriptor.code_words = model->streams_[0][1];
  descriptor.followers = model->cores - 1;
  for (uint32_t core = 1; core < model->cores; ++core) {
    descriptor.follower_offsets[core - 1] = model->streams_[core][0] - model->streams_[0][0];
    descriptor.follower_words[core - 1] = model->streams_[core][1];
  }
  for (uint32_t i = 0; i < model->region_count_; ++i) {
    descriptor.regions[i].base = job->bus_address_ + model->regions_[i][0];
    descriptor.regions[i].size_bytes = model->regions_[i][1];
  }
  memcpy(job->memory_, &descriptor, sizeof descriptor);
}

gemmate_result gemmate_load(gemmate_job *job, const gemmate_platform *platform,
                            const gemmate_memory *memory, const gemmate_model *model,
                            const void *image, size_t image_bytes) {
  const uint32_t code = model->streams_[0][0], end = model->image_bytes_;
  memset(job, 0, sizeof *job);
  job->platform_ = *platform;
  job->memory_ = (uint8_t *)memory->pointer;
  job->bus_address_ = memory->bus_address;
  job->timeout_microseconds = model->timeout_microseconds_;

  const gemmate_result refusal = check_memory(memory, model->memory_bytes);
  if (refusal) return refusal;
  /* The image starts with room for the descriptor, which an earlier load may have filled. */
  if (image_bytes != end || adler32((const uint8_t *)image + code, end - code) != model->checksum_)
    return GEMMATE_ERROR_IMAGE;
  if (get(job, GEMMATE_REG_MAGIC) != GEMMATE_MAGIC) return GEMMATE_ERROR_MAGIC;
  if (get(job, GEMMATE_REG_FINGERPRINT) != GEMMATE_FINGERPRINT) return GEMMATE_ERROR_FINGERPRINT;
  put(job, GEMMATE_REG_IRQ_ENABLE, GEMMATE_IRQ_ENABLE_DONE_MASK | GEMMATE_IRQ_ENABLE_TIMEOUT_MASK);
  if (!settle(job)) return GEMMATE_ERROR_BUSY;

  if (image != job->memory_) memmove(job->memory_, image, end);
  memset(job->memory_ + end, 0, model->memory_bytes - end);
  describe(job, model);
  if (flush(job, 0, model->memory_bytes)) return GEMMATE_ERROR_PLATFORM;
  job->model_ = model;
  return GEMMATE_OK;
}

static gemmate_result note_fault(gemmate_job *job) {
  const uint32_t fault = get(job, GEMMATE_REG_FAULT);
  job->cause = (fault & GEMMATE_FAULT_CAUSE_MASK) >> GEMMATE_FAULT_CAUSE_SHIFT;
  job->stage = (fault & GEMMATE_FAULT_STAGE_MASK) >> GEMMATE_FAULT_STAGE_SHIFT;
  job->index = get(job, GEMMATE_REG_FAULT_INDEX);
  job->core = (fault & GEMMATE_FAULT_CORE_MASK) >> GEMMATE_FAULT_CORE_SHIFT;
  return GEMMATE_ERROR_FAULT;
}

/* The first core's registers tell of the whole job, however many cores it takes. */
static gemmate_result execute(gemmate_job *job) {
  uint32_t left_microseconds = job->timeout_microseconds;
  put(job, GEMMATE_REG_JOB_HIGH, (uint32_t)(job->bus_address_ >> 32));
  put(job, GEMMATE_REG_JOB, (uint32_t)job->bus_address_);
  const uint32_t ticket = get(job, GEMMATE_REG_JOBS_QUEUED);
  while (get(job, GEMMATE_REG_JOBS_ENDED) != ticket) {
    /* No job ends while a port is silent. */
    if (get(job, GEMMATE_REG_IRQ_STATUS) & GEMMATE_IRQ_STATUS_TIMEOUT_MASK) return note_fault(job);
    if (!spend(job, &left_microseconds)) return GEMMATE_ERROR_TIMEOUT;
  }
  job->cycles = (uint64_t)get(job, GEMMATE_REG_CYCLES_HIGH) << 32;
  job->cycles |= get(job, GEMMATE_REG_CYCLES_LOW);
  return get(job, GEMMATE_REG_STATUS) & GEMMATE_STATUS_FAULT_MASK ? note_fault(job) : GEMMATE_OK;
}

gemmate_result gemmate_run(gemmate_job *job) {
  const gemmate_model *model = job->model_;
  if (!model) return GEMMATE_ERROR_ARGUMENT;
  job->cycles = job->cause = job->stage = job->index = job->core = 0;
  if (!settle(job)) return GEMMATE_ERROR_BUSY;

  uint32_t first = model->memory_bytes, stop = 0; /* Around the outputs. */
  for (uint32_t i = 0; i < model->output_count; ++i) {
    const gemmate_port *port = &model->outputs[i];
    memset(job->memory_ + port->offset, 0, port->size_bytes);
    if (!i) first = port->offset;
    stop = port->offset + port->size_bytes;
  }
  stop += (0u - stop) % GEMMATE_JOB_ALIGN_BYTES;
  memset(job->memory_ + model->zero_offset_, 0, model->ports_offset_ - model->zero_offset_);
  if (flush(job, model->zero_offset_, model->memory_bytes)) return GEMMATE_ERROR_PLATFORM;

  const gemmate_result result = execute(job);
  if (!settle(job)) return GEMMATE_ERROR_BUSY;
  if (result) return result;
  if (invalidate(job, first, stop)) return GEMMATE_ERROR_PLATFORM;
  return GEMMATE_OK;
}
