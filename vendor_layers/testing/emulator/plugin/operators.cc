// The vendors' operators, registered as Paddle custom operators with the vendors' signatures.
//
// Their limits are written out here on purpose: sharing them with our backends would hide the
// backends' mistakes. All are one translation unit, since Paddle's headers take seconds to parse.
#include "operators/ascend.h"
#include "operators/ascend_mc2.h"
#include "operators/cambricon.h"
#include "operators/enflame.h"
#include "operators/tecorigin.h"

void emulator::RegisterOperators() {
  if (DeviceType() == "npu" && ascend::Chip() != "910a") {  // whose plug-in has none
    ascend::Register();
    ascend::RegisterMc2();
  }
  if (DeviceType() == "mlu") cambricon::Register();
  if (DeviceType() == "sdaa") tecorigin::Register();
  if (DeviceType() == "gcu") enflame::Register();
}
