#include "tensor_view.h"

#include <algorithm>

#include "stand_in.h"

namespace lk {
namespace {

struct Dtype {
  int32_t code;
  const char* name;
  Format format;
  int components;
};

const Dtype kDtypes[] = {
    {aoti_torch_dtype_float32(), "float32", kFloat32, 1},
    {aoti_torch_dtype_bfloat16(), "bfloat16", kBFloat16, 1},
    {aoti_torch_dtype_float64(), "float64", kFloat64, 1},
    {aoti_torch_dtype_int16(), "int16", kInt16, 1},
    {aoti_torch_dtype_float16(), "float16", kFloat16, 1},
    {aoti_torch_dtype_uint8(), "uint8", kQuantized8, 1},
    {aoti_torch_dtype_complex64(), "complex64", kFloat32, 2},
    {aoti_torch_dtype_complex128(), "complex128", kFloat64, 2},
};
const int32_t kBool = aoti_torch_dtype_bool(), kStrided = aoti_torch_layout_strided();

const Dtype* find_dtype(int32_t code) { return std::ranges::find(kDtypes, code, &Dtype::code); }

bool is_dense(Dims sizes, Dims strides, int64_t count) {
  // Each round finds the dimension that steps over the block covered so far.
  for (int64_t block = 1; block < count;) {
    size_t d = sizes.size();
    while (d > 0 && (sizes[d - 1] == 1 || strides[d - 1] != block)) --d;
    if (d == 0) return false;
    block *= sizes[d - 1];
  }
  return true;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, ArgumentName name) {
  out << name.argument;
  return name.index < 0 ? out : out << '[' << name.index << ']';
}

std::ostream& operator<<(std::ostream& out, Device device) {
  if (device.is_cuda()) return out << "cuda:" << device.index;
  if (is_stand_in(device)) return out << "standin:" << device.index;
  return out << (device.is_cpu() ? "cpu" : "a device that is neither cpu nor cuda");
}

std::ostream& operator<<(std::ostream& out, Dims dims) {
  out << '(';
  for (size_t d = 0; d < dims.size(); ++d) out << (d ? ", " : "") << dims[d];
  return out << ')';
}

bool is_absent(Handle tensor) {
  return query(aoti_torch_get_dtype, tensor) == kBool && query(aoti_torch_get_numel, tensor) == 0;
}

bool is_strided(Handle tensor) { return query(aoti_torch_get_layout, tensor) == kStrided; }

TensorView::TensorView(Handle tensor, ArgumentName name)
    : handle(tensor), name(name), dtype(query(aoti_torch_get_dtype, tensor)) {
  const Dtype* known = find_dtype(dtype);
  if (known == std::end(kDtypes)) {
    fail(name, " has an unsupported dtype; use float32, float64, bfloat16 or float16");
  }
  if (!is_strided(tensor)) fail(name, " is sparse; pass a dense tensor");
  format = known->format;
  components = known->components;
  device = Device::of(tensor);
  if (!device.is_cpu() && !device.is_cuda() && !is_stand_in(device))
    fail(name, " is on ", device, "; move it to the CPU or a CUDA device");
  const size_t dims = query(aoti_torch_get_dim, tensor);
  sizes = {query(aoti_torch_get_sizes, tensor), dims};
  strides = {query(aoti_torch_get_strides, tensor), dims};
  count = query(aoti_torch_get_numel, tensor);
  if (count == 0) return;
  dense = is_dense(sizes, strides, count);

  // A tensor keeps its shape when its storage is freed or shrunk, as FSDP does.
  int64_t last = query(aoti_torch_get_storage_offset, tensor);
  for (size_t d = 0; d < dims; ++d) last += (sizes[d] - 1) * strides[d];
  const int bytes = bytes_of(format);
  if ((last + 1) * components * bytes > query(aoti_torch_get_storage_size, tensor)) {
    fail(name, " reaches past the end of its storage, which was freed or shrunk");
  }
  data = static_cast<char*>(query(aoti_torch_get_data_ptr, tensor));
  if (!data) fail(name, " has no memory; pass a tensor with allocated storage");
  if (!device.is_cpu()) check_alignment();
}

void TensorView::check_alignment() const {
  if (reinterpret_cast<uintptr_t>(data) % bytes_of(format)) {
    fail(name, " is not aligned to the size of its dtype; pass a clone of it");
  }
}

bool TensorView::overlaps_itself() const {
  int64_t reach = 1;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && strides[d] == 0) return true;
    reach += (sizes[d] - 1) * strides[d];
  }
  return reach < count;
}

bool TensorView::has_strides(Dims other) const {
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && strides[d] != other[d]) return false;
  }
  return true;
}

const char* TensorView::dtype_name() const { return find_dtype(dtype)->name; }

}  // namespace lk
