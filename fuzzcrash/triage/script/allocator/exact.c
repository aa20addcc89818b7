/* A tensor's last page stays closed too. Each access to it is checked, and then runs alone under x86's trap flag. */
static struct sigaction before;
static __thread __attribute__((tls_model("initial-exec"))) struct block *opened[16];
static __thread __attribute__((tls_model("initial-exec"))) int open_count;

static void on_step(int number, siginfo_t *info, void *context) {
  greg_t *flags = &((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL];
  struct block *block = number == SIGSEGV && info->si_code > 0 ? block_at(info->si_addr) : NULL;
  if (number == SIGTRAP) {
    for (*flags &= ~0x100; open_count;)
      if ((block = opened[--open_count])->stepped) mprotect(page_of(block->end - 1), PAGE, PROT_NONE);
  } else if (block && block->stepped && (char *)info->si_addr < block->end && open_count < 16) {
    mprotect(page_of(info->si_addr), PAGE, PROT_READ | PROT_WRITE);
    opened[open_count++] = block, *flags |= 0x100;
  } else {
    sigaction(SIGSEGV, &before, NULL); /* The access is out of bounds, so it faults again and ends the process. */
    if (info->si_code <= 0) raise(SIGSEGV);
  }
}

void start_stepping(struct block *block) {
  struct sigaction action = {.sa_sigaction = on_step, .sa_flags = SA_SIGINFO};
  static int started;
  if (!started++) sigaction(SIGSEGV, &action, &before), sigaction(SIGTRAP, &action, NULL);
  block->stepped = 1;
  mprotect(page_of(block->end - 1), PAGE, PROT_NONE);
}

/* A copy moves many bytes in one access, so its last byte is touched first. */
void *__memmove_chk(void *, const void *, size_t, size_t);
void *memmove(void *to, const void *from, size_t size) {
  if (size) (void)((volatile const char *)from)[size - 1];
  return __memmove_chk(to, from, size, -1);
}
void *memcpy(void *to, const void *from, size_t size) { return memmove(to, from, size); }
