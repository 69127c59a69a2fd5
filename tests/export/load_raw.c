// Maps a file of raw code, which may not write to itself, and gives it one record: load_raw FILE IN_BYTES OUT_BYTES
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef long Entry(const void *const *inputs, void *const *outputs, void *arena);

int main(int count, char **words) {
  const int file = count == 4 ? open(words[1], O_RDONLY) : -1;
  void *code = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
  if (code == MAP_FAILED) return 100;
  Entry *entry = (Entry *)code;
  const size_t in_bytes = atol(words[2]), out_bytes = atol(words[3]);
  void *input = malloc(in_bytes), *output = malloc(out_bytes);
  void *arena = mmap(0, entry(0, 0, 0), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  while (fread(input, 1, in_bytes, stdin) == in_bytes) {
    const long fault = entry((const void *const *)&input, &output, arena);
    if (fault) return fault;
    fwrite(output, 1, out_bytes, stdout);
  }
  return 0;
}
