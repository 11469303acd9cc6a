#include "redirect.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "plugin.h"

namespace emulator {
namespace {

struct Request {
  const char* symbol;
  void* replacement;
  int slots = 0;
};

// A library calls an exported function through a slot that its relocations name.
int RewriteSlots(dl_phdr_info* library, size_t, void* data) {
  if (!std::strstr(library->dlpi_name, "/libpaddle.so") &&
      !std::strstr(library->dlpi_name, "/libphi_core.so")) {
    return 0;
  }
  std::map<Elf64_Sxword, uintptr_t> dynamic;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    if (library->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
    auto* entry = reinterpret_cast<Elf64_Dyn*>(library->dlpi_addr + library->dlpi_phdr[i].p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) dynamic[entry->d_tag] = entry->d_un.d_ptr;
  }
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(dynamic[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(dynamic[DT_STRTAB]);
  const auto* relocations = reinterpret_cast<const Elf64_Rela*>(dynamic[DT_JMPREL]);
  auto& request = *static_cast<Request*>(data);
  const uintptr_t page = getpagesize();
  for (size_t i = 0; i < dynamic[DT_PLTRELSZ] / sizeof *relocations; ++i) {
    const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocations[i].r_info)];
    if (std::strcmp(names + symbol.st_name, request.symbol) != 0) continue;
    const uintptr_t slot = library->dlpi_addr + relocations[i].r_offset;
    if (mprotect(reinterpret_cast<void*>(slot - slot % page), page, PROT_READ | PROT_WRITE) == 0) {
      *reinterpret_cast<void**>(slot) = request.replacement;
      ++request.slots;
    }
  }
  return 0;
}

}  // namespace

void Redirect(const char* symbol, void* replacement) {
  Request request{symbol, replacement};
  dl_iterate_phdr(RewriteSlots, &request);
  if (request.slots == 0) {
    Fail(std::string("this build of Paddle does not import ") + symbol +
         ". Install the CPU wheel of Paddle 3.2.2 to 3.3.1.");
  }
}

}  // namespace emulator
