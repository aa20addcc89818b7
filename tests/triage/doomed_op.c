// An op library that fits its TensorFlow, and crashes on every call of its one op. It uses the C API, which compiles
// in no time. STAGE chooses where: 0 as it loads, 1 inside TensorFlow as the kernel is made, and 2 as it computes.
#include <stdlib.h>

void *TF_NewStatus(void), *TF_NewOpDefinitionBuilder(const char *);
void TF_OpDefinitionBuilderAddInput(void *, const char *), TF_OpDefinitionBuilderAddOutput(void *, const char *);
void TF_OpDefinitionBuilderAddAttr(void *, const char *), TF_RegisterOpDefinition(void *, void *);
void *TF_NewKernelBuilder(const char *, const char *, void *(*)(void *), void (*)(void *, void *), void (*)(void *));
void TF_RegisterKernelBuilder(const char *, void *, void *);
void TF_OpKernelConstruction_GetAttrInt32(void *, const char *, int *, void *);

static int *volatile nowhere;

static void *create(void *context) {
  if (STAGE == 1) TF_OpKernelConstruction_GetAttrInt32(context, "size", nowhere, TF_NewStatus());
  return NULL;
}

static void compute(void *kernel, void *context) { exit(*nowhere); }

__attribute__((constructor)) static void load(void) {
  if (STAGE == 0) abort();
  void *op = TF_NewOpDefinitionBuilder("Doomed");
  TF_OpDefinitionBuilderAddInput(op, "data: float");
  TF_OpDefinitionBuilderAddOutput(op, "out: float");
  TF_OpDefinitionBuilderAddAttr(op, "size: int = 1");
  TF_RegisterOpDefinition(op, TF_NewStatus());
  TF_RegisterKernelBuilder("Doomed", TF_NewKernelBuilder("Doomed", "CPU", create, compute, NULL), TF_NewStatus());
}
