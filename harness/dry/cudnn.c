/* cuDNN. A descriptor needs no GPU, so the real library makes and checks it where the target has one. Elsewhere it gets
 * the checks that cuDNN documents. Handles, workspaces and the choice of an algorithm are always answered here. */
#include "dry.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char DESCRIPTOR_CALLS[] =
    "cudnn@(Create|Destroy|Set|Get)@(Tensor|Filter|Convolution|Pooling|Activation|LRN)?(2d|4d|Nd)Descriptor?(Ex) "
    "cudnnSetConvolution@(GroupCount|MathType) cudnnGet@(Convolution|Pooling)@(2d|Nd)ForwardOutputDim "
    "cudnnDeriveBNTensorDescriptor cudnnGetErrorString";
enum { MOST_DIMENSIONS = 8 };

static int bad_parameter(void) { return cudnn_major < 9 ? 3 : 2000; }
int cudnn_unsupported(void) { return cudnn_major < 9 ? 9 : 3000; }

/* The real cuDNN: the one that is installed beside TensorFlow's wheel, or else the system's. */
static void *real_cudnn(void) {
    const char *folder = getenv("FUZZCRASH_DRY_CUDNN");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/libcudnn.so.%d", folder ? folder : "", cudnn_major);
    void *library = open_real(path);
    return library ? library : open_real(strrchr(path, '/') + 1);
}

void *real_cudnn_entry(const char *name) {
    void *library = matches(DESCRIPTOR_CALLS, name) ? real_cudnn() : NULL;
    return library ? real_symbol(library, name) : NULL;
}

/* TensorFlow takes any minor version from that of its build upwards. */
static size_t version(void) { return cudnn_major < 9 ? 8907 : 99900; }
static size_t runtime_version(void) { return 1000 * cuda_major; }
static int property(int which, int *value) { return *value = which == 0 ? cudnn_major : which == 1 ? cudnn_major < 9 ? 9 : 99 : 0, SUCCESS; }
static const char *error_words(int status) { return status == bad_parameter() ? "CUDNN_STATUS_BAD_PARAM" : "CUDNN_STATUS_NOT_SUPPORTED"; }
static void last_error_words(char *text, size_t room) { snprintf(text, room, "%s", ""); }

static int at_least(int least, int count, const int *numbers) {
    for (int i = 0; i < count; i++)
        if (numbers[i] < least) return 0;
    return 1;
}

static int if_all(int holds) { return holds ? SUCCESS : bad_parameter(); }

static int set_tensor(void *descriptor, int type, int rank, const int *sizes) {
    return rank > MOST_DIMENSIONS ? cudnn_unsupported() : if_all(at_least(1, rank, sizes));
}

static int set_filter(void *descriptor, int type, int format, int rank, const int *sizes) {
    return set_tensor(descriptor, type, rank, sizes);
}

static int set_four_dimensions(void *descriptor, int one, int other, int n, int c, int h, int w) {
    return set_tensor(descriptor, 0, 4, (int[]){n, c, h, w});
}

static int set_convolution(void *descriptor, int rank, const int *padding, const int *strides, const int *dilations) {
    return if_all(at_least(0, rank, padding) && at_least(1, rank, strides) && at_least(1, rank, dilations));
}

static int set_pooling(void *descriptor, int mode, int nan, int rank, const int *window, const int *padding, const int *strides) {
    return if_all(at_least(1, rank, window) && at_least(0, rank, padding) && at_least(1, rank, strides));
}

static int set_groups(void *descriptor, int groups) { return if_all(groups > 0); }

/* The graph interface, which convolutions use from cuDNN 8.2. Every graph has one engine, with no knob and no note. */
enum {
    HEURISTIC_RESULTS = 202, CONFIGURED_ENGINE = 300, KNOB_CHOICES = 302, CONFIGURED_WORKSPACE = 303,
    SHARED_MEMORY_USED = 304, PLANNED_CONFIGURATION = 401, PLANNED_WORKSPACE = 402,
    ENGINE_COUNT = 802, TENSOR_SIZES = 902, ENGINE_INDEX = 1301,
    KNOBS = 1302, NUMERICAL_NOTES = 1303, BEHAVIOUR_NOTES = 1305,
};

static int create_in_a_graph(int type, void **descriptor) { return create(descriptor); }

static int set_in_a_graph(void *descriptor, int name, int type, int64_t count, const int64_t *values) {
    for (int64_t i = 0; name == TENSOR_SIZES && i < count; i++)
        if (values[i] <= 0) return bad_parameter();
    return SUCCESS;
}

static int get_in_a_graph(void *descriptor, int name, int type, int64_t wanted, int64_t *count, void *values) {
    int64_t found = 1;
    switch (name) {
    /* The caller has made the descriptor, and ours are all alike. */
    case HEURISTIC_RESULTS: case CONFIGURED_ENGINE: case PLANNED_CONFIGURATION: break;
    case KNOB_CHOICES: case KNOBS: case NUMERICAL_NOTES: case BEHAVIOUR_NOTES: found = 0; break;
    case SHARED_MEMORY_USED: if (wanted) *(int32_t *)values = 0; break;
    case CONFIGURED_WORKSPACE: case PLANNED_WORKSPACE: case ENGINE_INDEX: case ENGINE_COUNT:
        if (wanted) *(int64_t *)values = name == ENGINE_COUNT;
        break;
    default: return doubt("it lacks attribute %d of a cuDNN graph", name), cudnn_unsupported();
    }
    if (count) *count = found;
    return SUCCESS;
}

ANSWER(size_t, 5) ANSWER(size_t, 6) ANSWER(size_t, 8) ANSWER(size_t, 10)

const struct entry CUDNN_ENTRIES[] = {
    {"cudnnGetVersion", version},
    {"cudnnGetCudartVersion", runtime_version},
    {"cudnnGetProperty", property},
    {"cudnnGetErrorString", error_words},
    {"cudnnGetLastErrorString", last_error_words},
    {"cudnnCreate?(@(Tensor|Filter|Convolution|Pooling|Activation|LRN)Descriptor)", create},
    {"cudnnDestroy?(@(Tensor|Filter|Convolution|Pooling|Activation|LRN)Descriptor) cudnnBackendDestroyDescriptor", destroy},
    {"cudnnSetStream cudnn*VersionCheck cudnnSetConvolutionMathType cudnnSet@(Activation|LRN)Descriptor cudnnBackendFinalize", succeed},
    {"cudnnSetTensorNdDescriptor", set_tensor},
    {"cudnnSetFilterNdDescriptor", set_filter},
    {"cudnnSet@(Tensor|Filter)4dDescriptor", set_four_dimensions},
    {"cudnnSetConvolutionNdDescriptor", set_convolution},
    {"cudnnSetPoolingNdDescriptor", set_pooling},
    {"cudnnSetConvolutionGroupCount", set_groups},
    {"cudnnBackendCreateDescriptor", create_in_a_graph},
    {"cudnnBackendSetAttribute", set_in_a_graph},
    {"cudnnBackendGetAttribute", get_in_a_graph},
    {"cudnnGetBatchNormalizationTrainingExReserveSpaceSize", size_t_at_5},
    {"cudnnGetConvolution@(Forward|BackwardData|BackwardFilter)WorkspaceSize", size_t_at_6},
    {"cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize", size_t_at_8},
    {"cudnnGetBatchNormalizationBackwardExWorkspaceSize", size_t_at_10},
    {"cudnnConvolution@(Forward|BackwardData|BackwardFilter|BackwardBias|BiasActivationForward) cudnnBackendExecute "
     "cudnn@(Pooling|LRNCrossChannel|Activation|Softmax)@(Forward|Backward) cudnn@(Transform|Add)Tensor "
     "cudnnBatchNormalization@(ForwardInference|ForwardTraining|Backward)?(Ex)", run_on_device},
    {0},
};
