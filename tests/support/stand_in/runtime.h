// What torch asks of every back end: a current device, streams, memory and random generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "events.h"

namespace stand_in {

using namespace at;

constexpr DeviceType kType = DeviceType::PrivateUse1;
constexpr DispatchKey kKey = DispatchKey::PrivateUse1;
constexpr DeviceIndex kDeviceCount = 2;

inline thread_local DeviceIndex current_index = 0;

inline Device with_index(Device device) {
  return device.has_index() || device.type() != kType ? device : Device(kType, current_index);
}

// Each device has one stream, and its work is done by the time that an op returns.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {kType, current_index}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_index = with_index(device).index();
  }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current_index, with_index(device).index())};
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, with_index(device));
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for_device("Event.synchronize"); }
  void synchronizeStream(const Stream&) const override { wait_for_device("Stream.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("synchronize"); }
};

// The host's memory, under the current device's name.
struct HostMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    DataPtr data = c10::GetCPUAllocator()->allocate(bytes);
    data.unsafe_set_device({kType, current_index});
    return data;
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }
};
inline HostMemory allocator;

// A CPU generator whose seed is scrambled, as a GPU draws other numbers from the same seed.
struct DeviceGenerator final : c10::GeneratorImpl {
  static constexpr uint64_t kScramble = 0x51A;

  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl({kType, index}, DispatchKeySet(kKey)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ kScramble); }
  uint64_t current_seed() const override { return host.current_seed() ^ kScramble; }
  uint64_t seed() override { return host.seed() ^ kScramble; }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<TensorImpl> get_state() const override {
    return host.get_state().getIntrusivePtr();
  }
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->host = host.clone();
    return copy;
  }

  Generator host = at::detail::createCPUGenerator();
};

inline const Generator& default_generator(DeviceIndex index) {
  static const auto* generators = new Generator[kDeviceCount]{make_generator<DeviceGenerator>(0),
                                                              make_generator<DeviceGenerator>(1)};
  return generators[index < 0 ? current_index : index];
}

struct Hooks final : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<DeviceGenerator>(index);
  }
  // FSDP2 frees and refills its gathered weights in this way.
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    DataPtr data = allocator.allocate(bytes);
    data.unsafe_set_device(storage.device());
    if (const size_t kept = std::min(bytes, storage.nbytes())) {
      std::memcpy(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

}  // namespace stand_in
