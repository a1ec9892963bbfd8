// The extension module. It is one translation unit, since torch's headers take most of the time.
#include "backend.h"
#include "operators.h"

namespace sim {

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

PYBIND11_MODULE(_simulator, module) {
  c10::SetAllocator(kDeviceType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  module.def("set_device_count", [](int count) { device_count = count; });
  module.def("device_count", [] { return device_count.load(); });
  module.def("current_device", [] { return int(current_device); });
  module.def("host_syncs", [] { return host_syncs.load(); });
  module.def("touched_devices", [] { return touched_devices.load(); });
  module.def("on_host", on_host);
  module.def("push", push_python);
  module.def("set_held", [](bool held) { stream_is_held = held; });
  module.def("ticket", [] { return stream.ticket(); });
  module.def("wait", [](uint64_t ticket) { stream.wait(ticket); });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init<int, int>())
      .def("perform_nocolor_split", &Backend::nocolor_split)
      .def("bound_device", &Backend::getBoundDeviceId)
      .def("count_collective", [](Backend& backend) { return ++backend.sequence_number; });
}

}  // namespace sim
