// Included before a kernel's HIP source, this makes it a host function. Each lane is a fiber of the
// stand-in runtime, which switches lanes at barriers and at operations of a whole wave.
#pragma once

struct Lane {
  unsigned workitem, workgroup[3];
};

extern "C" {
extern const Lane* stand_in_lane;
void stand_in_barrier();
void stand_in_wave_barrier();
// Waits for the wave. `a` and `b` are this lane's f16 elements, 16 on gfx11 and 8 on gfx12.
void stand_in_wmma(int generation, const void* a, const void* b, float* sums);
}

#ifdef TWIN
typedef float Floats __attribute__((ext_vector_type(8)));
typedef _Float16 EightHalves __attribute__((ext_vector_type(8)));
typedef _Float16 SixteenHalves __attribute__((ext_vector_type(16)));

#define device unused
#define global used
#define amdgpu_flat_work_group_size(least, most) used
#define shared section("lds")

#define __builtin_amdgcn_workitem_id_x() (stand_in_lane->workitem + 0)
#define __builtin_amdgcn_workgroup_id_x() (stand_in_lane->workgroup[0] + 0)
#define __builtin_amdgcn_workgroup_id_y() (stand_in_lane->workgroup[1] + 0)
#define __builtin_amdgcn_workgroup_id_z() (stand_in_lane->workgroup[2] + 0)
#define __builtin_amdgcn_s_barrier stand_in_barrier
#define __builtin_amdgcn_wave_barrier stand_in_wave_barrier
#define __builtin_amdgcn_fence(...) asm volatile("" ::: "memory")
#define __builtin_amdgcn_exp2f __builtin_exp2f

template <int generation, class Operand> static inline Floats wmma(Operand a, Operand b, Floats sums) {
  stand_in_wmma(generation, &a, &b, (float*)&sums);
  return sums;
}
#if defined(__GFX12__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 wmma<12, EightHalves>
#elif defined(__GFX11__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 wmma<11, SixteenHalves>
#endif

extern "C" {
extern char __start_lds[] __attribute__((weak, visibility("hidden")));
extern char __stop_lds[] __attribute__((weak, visibility("hidden")));
char* twin_lds[2] = {__start_lds, __stop_lds};
}
#endif
