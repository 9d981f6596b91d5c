/* Runs one job at a time, and needs only the header of `gemmate export`. */
#include <stdint.h>

#include "gemmate.h"

/* The platform's own: 32-bit accesses to s_axi_control, in order with accesses to memory. */
uint32_t control_read(uint32_t offset);
void control_write(uint32_t offset, uint32_t value);
void wait_for_interrupt(void); /* It may return early. */

/* Returns 0 if this is the accelerator that the header describes. */
int accelerator_open(void) {
  if (control_read(GEMMATE_REG_MAGIC) != GEMMATE_MAGIC) return -1;
  if (control_read(GEMMATE_REG_FINGERPRINT) != GEMMATE_FINGERPRINT) return -1;
  control_write(GEMMATE_REG_IRQ_ENABLE,
                GEMMATE_IRQ_ENABLE_DONE_MASK | GEMMATE_IRQ_ENABLE_TIMEOUT_MASK);
  return 0;
}

/* Addresses are those that the accelerator sees. */
void accelerator_describe(gemmate_descriptor *job, uint64_t code_address, uint32_t code_bytes,
                          const gemmate_region *regions, unsigned count) {
  *job = (gemmate_descriptor){.version = GEMMATE_DESCRIPTOR_VERSION,
                              .fingerprint = GEMMATE_FINGERPRINT,
                              .code_address = code_address,
                              .code_words = code_bytes / 4};
  for (unsigned i = 0; i < count && i < GEMMATE_REGIONS; ++i) job->regions[i] = regions[i];
}

/* Clean the job's memory from the cache first. Returns 0, or a GEMMATE_CAUSE_...
   After GEMMATE_CAUSE_TIMEOUT, keep that memory until the job has ended. */
uint32_t accelerator_run(uint64_t descriptor_address) {
  /* An earlier job that timed out is either still waiting, or has left its fault. */
  if (control_read(GEMMATE_REG_STATUS) & GEMMATE_STATUS_BUSY_MASK) return GEMMATE_CAUSE_TIMEOUT;
  control_write(GEMMATE_REG_COMMAND, GEMMATE_COMMAND_CLEAR_MASK);
  control_write(GEMMATE_REG_JOB_HIGH, (uint32_t)(descriptor_address >> 32));
  control_write(GEMMATE_REG_JOB, (uint32_t)descriptor_address);
  uint32_t ticket = control_read(GEMMATE_REG_JOBS_QUEUED);
  for (;;) {
    /* Clear before looking, so that a job that ends in between raises the interrupt again. */
    control_write(GEMMATE_REG_IRQ_STATUS,
                  GEMMATE_IRQ_STATUS_DONE_MASK | GEMMATE_IRQ_STATUS_TIMEOUT_MASK);
    if (control_read(GEMMATE_REG_JOBS_ENDED) == ticket) break;
    if (control_read(GEMMATE_REG_STATUS) & GEMMATE_STATUS_SILENT_MASK) return GEMMATE_CAUSE_TIMEOUT;
    wait_for_interrupt();
  }
  if (!(control_read(GEMMATE_REG_STATUS) & GEMMATE_STATUS_FAULT_MASK)) return 0;
  return (control_read(GEMMATE_REG_FAULT) & GEMMATE_FAULT_CAUSE_MASK) >> GEMMATE_FAULT_CAUSE_SHIFT;
}
