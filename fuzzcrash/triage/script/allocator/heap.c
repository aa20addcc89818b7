/* The other blocks of the heap, such as those of a std::vector, are guarded too. */
void *__libc_realloc(void *, size_t);
void *malloc(size_t size) { return guarded(16, size, 0); }
void *realloc(void *memory, size_t size) {
  struct block *old = block_at(memory);
  if (!old) return __libc_realloc(memory, size);
  char *moved = malloc(size);
  if (moved) memcpy(moved, memory, size < (size_t)(old->end - old->start) ? size : (size_t)(old->end - old->start)), free(memory);
  return moved;
}
