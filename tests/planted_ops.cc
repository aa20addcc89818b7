// An op library with one planted bug in each op, but for Correct and WholePackets.
// SharedLeft and SharedRight have the same one. Linked with `build` as 2, it is the library with its bugs mended.
#include <emmintrin.h>

#include <cstdint>
#include <cstring>
#include <vector>

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/util/work_sharder.h"

using namespace tensorflow;

extern "C" int build;

namespace planted {

// Each op takes a vector and a scalar, checks that much, and returns a vector of the same length.
template <void (*Body)(OpKernelContext*, const float* in, float* out, int64_t size, int32_t index)>
class Kernel : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* context) override {
    const Tensor &data = context->input(0), &index = context->input(1);
    OP_REQUIRES(context, data.dims() == 1 && data.NumElements() > 0, absl::InvalidArgumentError("data must be a vector"));
    OP_REQUIRES(context, index.dims() == 0, absl::InvalidArgumentError("index must be a scalar"));
    const int32_t number = index.scalar<int32_t>()();
    OP_REQUIRES(context, build != 2 || (number >= 0 && number < 4 && number < data.NumElements()),
                absl::InvalidArgumentError("index is out of range"));
    Tensor* output = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, data.shape(), &output));
    output->flat<float>().setZero();
    Body(context, data.flat<float>().data(), output->flat<float>().data(), data.NumElements(), number);
  }
};

#define PLANT(Op)                                                                                   \
  void Op(OpKernelContext*, const float*, float*, int64_t, int32_t);                                \
  REGISTER_OP(#Op).Input("data: float").Input("index: int32").Output("out: float").SetShapeFn(      \
      shape_inference::UnknownShape);                                                               \
  REGISTER_KERNEL_BUILDER(Name(#Op).Device(DEVICE_CPU), Kernel<Op>);                                \
  void Op(OpKernelContext* context, const float* in, float* out, int64_t size, int32_t index)

float ReadShared(const float* in, int32_t index) { return in[index]; }

int64_t Descend(int64_t depth) {
  volatile char frame[256];
  frame[0] = 1;
  return depth == 0 ? 0 : Descend(depth - 1) + frame[0];
}

PLANT(Correct) {
  if (index == 700000003) return;  // Only the constants of coverage lead here.
  if (3 * int64_t{index} + 5 == size * 3000009 + 11) return;  // Only the operands of this comparison lead here.
  out[0] = index >= 0 && index < size ? in[index] : 0;
}

PLANT(ReadPast) { out[0] = in[index]; }
PLANT(WritePast) { out[index] = in[0]; }
PLANT(SharedLeft) { out[0] = ReadShared(in, index); }
PLANT(SharedRight) { out[size - 1] = ReadShared(in, index); }

// These stay within a tensor's alignment, unless its size happens to fill that.
PLANT(OffByOne) { out[0] = index >= 0 && index <= size && size % 16 ? in[index] : 0; }
PLANT(CopyOneMore) {
  float copied[16];
  if (index < 0 && size < 16) memcpy(copied, in, (size + 1) * sizeof *in);
}

// It reads past the last element, but never past the aligned packet that holds it.
PLANT(WholePackets) {
  for (int64_t i = 0; i < size; i += 4) out[0] += _mm_cvtss_f32(_mm_load_ps(in + i));
}

PLANT(VectorPast) {
  const std::vector<float> table(4, 1);
  out[0] = index >= 0 && index < 64 ? table[index] : 0;
}

// Each shard adds its offset twice, which is harmless while there is only one.
PLANT(Sharded) {
  const auto* pool = context->device()->tensorflow_cpu_worker_threads();
  Shard(pool->num_threads, pool->workers, size, 100, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i++) out[build == 2 ? i : first + i] = in[i];
  });
}

PLANT(FailedCheck) { CHECK(index >= 0); }
PLANT(DivideByZero) { out[0] = size / index; }
PLANT(Recurse) { out[0] = Descend(index < 0 ? index : 0); }

// Two calls in one process, with numbers that no fuzzer guesses. It is for the test of bisection.
PLANT(Primed) {
  static bool primed = false;
  CHECK(!(primed && index == 700000002));
  primed |= index == 700000001;
}

// It crashes nothing, and returns whatever the heap held.
PLANT(Unwritten) {
  Tensor scratch(DT_FLOAT, TensorShape({size}));
  for (int64_t i = 0; i < size; i++) out[i] = scratch.flat<float>()(i);
}

PLANT(NullRead) {
  const float* volatile source = index < 0 ? nullptr : in;
  out[0] = *source;
}

PLANT(LoopForever) {
  for (volatile int32_t left = index; left < 0;) {
  }
}

PLANT(UseAfterFree) {
  Tensor scratch(DT_FLOAT, TensorShape({4}));
  float* values = scratch.flat<float>().data();
  values[0] = 1;
  if (index < 0) scratch = Tensor();
  out[0] = values[0];
}

// Guard pages stop these two at the read, and plain TensorFlow goes on to the second fault.
void Spread(float* out, int32_t count, float value) {
  for (int32_t i = 0; i <= count; i++) out[i] = value;
}

PLANT(ReadThenWrite) {
  if (index >= 0 && index < 64) Spread(out, index, in[index]);
}

PLANT(ReadThenCheck) {
  if (index >= 0 && index < 64) out[0] = in[index];
  CHECK(index < size && index != -7);
}

// `w` has four columns for each column of `state`, and a row for each column of `x` and of `state`. The kernel takes
// the size of its cell from `w`, and checks all but `state` against that.
class Cell : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* context) override {
    const Tensor &x = context->input(0), &state = context->input(1), &w = context->input(2), &b = context->input(3);
    OP_REQUIRES(context, x.dims() == 2 && state.dims() == 2 && w.dims() == 2 && b.dims() == 1,
                absl::InvalidArgumentError("wrong rank"));
    const int64_t cell = w.dim_size(1) / 4;
    OP_REQUIRES(context, w.dim_size(1) == 4 * cell && b.dim_size(0) == 4 * cell && w.dim_size(0) == x.dim_size(1) + cell,
                absl::InvalidArgumentError("wrong weights"));
    OP_REQUIRES(context, x.dim_size(0) == 1 && state.dim_size(0) == 1, absl::InvalidArgumentError("wrong batch"));
    Tensor* output = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, state.shape(), &output));
    for (int64_t i = 0; i < cell; i++) output->flat<float>().data()[i] = b.flat<float>()(i);
  }
};
REGISTER_OP("Cell").Input("x: float").Input("state: float").Input("w: float").Input("b: float").Output("out: float")
    .SetShapeFn(shape_inference::UnknownShape);
REGISTER_KERNEL_BUILDER(Name("Cell").Device(DEVICE_CPU), Cell);

// It takes only a key that no fuzzer guesses, which it knows by its hash. The bug is behind that.
class Locked : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* context) override {
    const Tensor &key = context->input(0), &data = context->input(1), &index = context->input(2);
    OP_REQUIRES(context, key.dims() == 0 && index.dims() == 0, absl::InvalidArgumentError("two must be scalars"));
    uint64_t hash = 14695981039346656037u;
    for (char byte : key.scalar<tstring>()()) hash = (hash ^ uint8_t(byte)) * 1099511628211u;
    OP_REQUIRES(context, hash == 10895739878392776337u, absl::InvalidArgumentError("refused"));
    CHECK(index.scalar<int32_t>()() >= 0);
    context->set_output(0, data);
  }
};
REGISTER_OP("Locked").Input("key: string").Input("data: float").Input("index: int32").Output("out: float").SetShapeFn(
    shape_inference::UnknownShape);
REGISTER_KERNEL_BUILDER(Name("Locked").Device(DEVICE_CPU), Locked);

}  // namespace planted
