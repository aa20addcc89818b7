/* cuBLAS, cuFFT, cuSOLVER and cuSPARSE. A routine is listed only if all of its outputs are on the device, or are
 * answered here. One that gives the host a result of its computation is left out, and so fails as unsupported. */
#include "dry.h"

#include <stdlib.h>
#include <string.h>

ANSWER(int, 3) ANSWER(int, 5) ANSWER(int, 7) ANSWER(int, 11)
ANSWER(size_t, 8) ANSWER(size_t, 9) ANSWER(size_t, 10) ANSWER(size_t, 14)

/* A handle or a descriptor is an array of the settings that it has been given, by the number of the attribute. */
enum { MOST_SETTINGS = 64, POINTER_MODE = 0, MATH_MODE = 1, STREAM = 2, BLAS_INVALID_VALUE = 7 };

static int create_with(int64_t **settings, int first, int second) {
    *settings = calloc(MOST_SETTINGS, sizeof **settings);
    return (*settings)[0] = first, (*settings)[1] = second, SUCCESS;
}

static int create_blank(int64_t **settings) { return create_with(settings, 0, 0); }
static int create_layout(int64_t **settings, int type) { return create_with(settings, type, 0); }
static int set_pointer_mode(int64_t *settings, int mode) { return settings[POINTER_MODE] = mode, SUCCESS; }
static int get_pointer_mode(int64_t *settings, int *mode) { return *mode = settings[POINTER_MODE], SUCCESS; }
static int set_math_mode(int64_t *settings, int mode) { return settings[MATH_MODE] = mode, SUCCESS; }
static int get_math_mode(int64_t *settings, int *mode) { return *mode = settings[MATH_MODE], SUCCESS; }
static int set_stream(int64_t *settings, int64_t stream) { return settings[STREAM] = stream, SUCCESS; }
static int get_stream(int64_t *settings, int64_t *stream) { return *stream = settings[STREAM], SUCCESS; }

static int set_attribute(int64_t *settings, unsigned name, const void *value, size_t size) {
    if (name >= MOST_SETTINGS || size > sizeof *settings) return BLAS_INVALID_VALUE;
    return memcpy(&settings[name], value, size), SUCCESS;
}

static int get_attribute(int64_t *settings, unsigned name, void *value, size_t size, size_t *written) {
    if (name >= MOST_SETTINGS || size > sizeof *settings) return BLAS_INVALID_VALUE;
    if (written) *written = size;
    return memcpy(value, &settings[name], size), SUCCESS;
}

static int one_algorithm(TWELVE_ARGUMENTS(a)) {
    enum { SIZE_OF_A_RESULT = 96 };
    return memset(a8, 0, SIZE_OF_A_RESULT), *(int *)a9 = 1, SUCCESS;
}

static int solve_batch(TWELVE_ARGUMENTS(a)) { return *(int *)a9 = 0, run_on_device(); }

static int multiply(void *handle, int transpose_a, int transpose_b, int m, int n, int k) {
    return m < 0 || n < 0 || k < 0 ? BLAS_INVALID_VALUE : run_on_device();
}

static int property(int which, int *value) { return *value = which ? 9 : cuda_major, SUCCESS; }
static int version(void *handle, int *value) { return *value = 10000 * cuda_major + 900, SUCCESS; }
static const char *status_words(void) { return "the dry driver refused the call"; }

enum { FFT_INVALID_SIZE = 8 };
static int create_plan(int *plan) { return *plan = 1, SUCCESS; }
static int planned(int is_sound, size_t *workspace) { return is_sound ? (*workspace = WORKSPACE, SUCCESS) : FFT_INVALID_SIZE; }
static int plan_1d(int plan, int x, int type, int batch, size_t *workspace) { return planned(x > 0 && batch > 0, workspace); }
static int plan_2d(int plan, int x, int y, int type, size_t *workspace) { return planned(x > 0 && y > 0, workspace); }
static int plan_3d(int plan, int x, int y, int z, int type, size_t *workspace) { return planned(x > 0 && y > 0 && z > 0, workspace); }

#define PLAN_MANY(name, number) \
    static int name(int plan, int rank, const number *sizes, void *in, number in_stride, number in_distance, void *out, \
                    number out_stride, number out_distance, int type, number batch, size_t *workspace) { \
        int is_sound = rank >= 1 && rank <= 3 && batch > 0; \
        for (int i = 0; is_sound && i < rank; i++) is_sound = sizes[i] > 0; \
        return planned(is_sound, workspace); \
    }
PLAN_MANY(plan_many, int)
PLAN_MANY(plan_many_64, int64_t)

const struct entry MATH_ENTRIES[] = {
    {"cublasCreate_v2 cublasLt?(MatmulPreference)Create", create_blank},
    {"cublasLtMatmulDescCreate", create_with},
    {"cublasLtMatrixLayoutCreate", create_layout},
    {"cublasDestroy_v2 cublasLt?(MatmulPreference|MatmulDesc|MatrixLayout)Destroy", destroy},
    {"cublasSetPointerMode_v2", set_pointer_mode},
    {"cublasGetPointerMode_v2", get_pointer_mode},
    {"cublasSetMathMode", set_math_mode},
    {"cublasGetMathMode", get_math_mode},
    {"cublasSetStream_v2", set_stream},
    {"cublasGetStream_v2", get_stream},
    {"cublasLt@(MatmulPreference|MatmulDesc|MatrixLayout)SetAttribute", set_attribute},
    {"cublasLt@(MatmulPreference|MatmulDesc|MatrixLayout)GetAttribute", get_attribute},
    {"cublasLtMatmulAlgoGetHeuristic", one_algorithm},
    {"cublasGetProperty", property},
    {"cublasGetVersion_v2", version},
    {"cublas?(Lt)GetStatus@(Name|String) cusparseGetError@(Name|String)", status_words},
    {"cublas@([HSDCZ]gemm|Gemm)?(_v2|3m|Ex|Batched|StridedBatched)?(Ex)", multiply},
    {"cublas[SDCZ]getrsBatched", solve_batch},
    {"cublas[SDCZ]@(gemv_v2|trsm_v2|axpy_v2|copy_v2|scal_v2|geam|@(trsm|getrf|getri|matinv)Batched) "
     "cublas@(Cs|Zd)scal_v2 cublasLtMatmul", run_on_device},

    {"cufftCreate", create_plan},
    {"cufftMakePlan1d", plan_1d},
    {"cufftMakePlan2d", plan_2d},
    {"cufftMakePlan3d", plan_3d},
    {"cufftMakePlanMany", plan_many},
    {"cufftMakePlanMany64", plan_many_64},
    {"cufftExec[CZRD]2[CZRD]", run_on_device},

    {"cusolverDnCreate?(GesvdjInfo|SyevjInfo) cusparseCreate?(MatDescr|Csr|DnMat|DnVec)", create},
    {"cusolverDnDestroy?(GesvdjInfo|SyevjInfo) cusparseDestroy?(MatDescr|SpMat|DnMat|DnVec)", destroy},
    {"cusolverDn[SDCZ]gesvd_bufferSize", int_at_3},
    {"cusolverDn[SDCZ]@(potrf|getrf|geqrf)_bufferSize", int_at_5},
    {"cusolverDn[SDCZ]@(orgqr|ungqr|syevd|heevd)_bufferSize", int_at_7},
    {"cusolverDn[SDCZ]@(ormqr|unmqr|gesvdjBatched)_bufferSize", int_at_11},
    {"cusolverDn[SDCZ]@(potrf?(Batched)|getr[fs]|geqrf|@(or|un)[gm]qr|@(sy|he)evd|gesvd?(jBatched))", run_on_device},

    {"cusparse[SDCZ]gtsv2?(_nopivot|StridedBatch)_bufferSizeExt", size_t_at_8},
    {"cusparseSpMV_bufferSize", size_t_at_9},
    {"cusparseSpMM_bufferSize", size_t_at_10},
    {"cusparseCsr2cscEx2_bufferSize", size_t_at_14},
    {"cusparse@([SDCZ]gtsv2?(_nopivot|StridedBatch)|Xcoo2csr|Xcsr2coo|SpM[MV]|Csr2cscEx2)", run_on_device},

    {"cublasSetWorkspace_v2 cufft@(Destroy|SetAutoAllocation|SetStream|SetWorkArea) cusolverDnSetStream "
     "cusparseSet@(Stream|MatType|MatIndexBase)", succeed},
    {0},
};
