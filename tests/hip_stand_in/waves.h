// Runs a launch on the host, one workgroup at a time, with one fiber for each lane.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "lanes.h"

constexpr int MAX_ARGUMENTS = 16, MAX_THREADS = 1024, WAVE = 32;

struct Twin {
  void (*function)(void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, void*, void*, void*, void*, void*);
  char** lds;
};

struct Launch {
  Twin twin;
  unsigned grid[3], threads;
  void* arguments[MAX_ARGUMENTS];
};

enum class Stop { barrier, wave_barrier, wmma, end };

struct Fiber : Lane {
  jmp_buf resume;
  bool exists;
  Stop stop;
  int generation;
  const _Float16 *a, *b;
  float* sums;
};

const Lane* stand_in_lane;
static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static const Launch* running;

static Fiber& me() { return *(Fiber*)stand_in_lane; }

// swapcontext would make a system call at each switch, so it only starts a fiber.
static void __attribute__((noinline)) pause(Stop stop) {
  me().stop = stop;
  if (!_setjmp(me().resume)) _longjmp(scheduler, 1);
}

static void fiber_main() {
  for (;; pause(Stop::end)) {
    void* const* a = running->arguments;
    running->twin.function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12],
                           a[13], a[14], a[15]);
  }
}

static void __attribute__((noinline)) step(Fiber& fiber) {
  stand_in_lane = &fiber;
  if (_setjmp(scheduler)) return;
  if (fiber.exists) _longjmp(fiber.resume, 1);
  fiber.exists = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_size = (256 << 10) + 64 * (&fiber - fibers);  // Staggered over the cache's sets.
  start.uc_stack.ss_sp = malloc(start.uc_stack.ss_size);
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

void stand_in_barrier() { pause(Stop::barrier); }

void stand_in_wave_barrier() { pause(Stop::wave_barrier); }

void stand_in_wmma(int generation, const void* a, const void* b, float* sums) {
  me().generation = generation, me().a = (const _Float16*)a, me().b = (const _Float16*)b, me().sums = sums;
  pause(Stop::wmma);
}

// D = A * B + C, in the layouts of AMD's matrix instruction calculator. With r = lane % 16 and
// h = lane / 16, element e of an operand is A[r][k] or B[k][r], and of the sums D[row][r]:
//   gfx11   k = e, and lanes 16 to 31 must repeat lanes 0 to 15   row = 2 * e + h
//   gfx12   k = 8 * (e / 4) + 4 * h + e % 4                       row = 8 * h + e
static const char* multiply(Fiber* wave) {
  const bool is_gfx11 = wave->generation == 11;
  float a[16][16], b[16][16], product[16][16] = {};
  for (int lane = 0; lane < WAVE; lane++) {
    const int r = lane % 16, h = lane / 16;
    if (is_gfx11 && h) {
      if (memcmp(wave[lane].a, wave[r].a, 32) || memcmp(wave[lane].b, wave[r].b, 32))
        return "the halves of a wave gave WMMA different operands";
      continue;
    }
    for (int e = 0; e < (is_gfx11 ? 16 : 8); e++) {
      const int k = is_gfx11 ? e : 8 * (e / 4) + 4 * h + e % 4;
      a[r][k] = wave[lane].a[e], b[k][r] = wave[lane].b[e];
    }
  }
  for (int row = 0; row < 16; row++)
    for (int k = 0; k < 16; k++)
      for (int column = 0; column < 16; column++) product[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < WAVE; lane++)
    for (int e = 0, h = lane / 16; e < 8; e++)
      wave[lane].sums[e] += product[is_gfx11 ? 2 * e + h : 8 * h + e][lane % 16];
  return nullptr;
}

// Runs to the next barrier or the end, before the next wave starts: a missing barrier gives wrong values.
static const char* run_wave(Fiber* wave, int lanes) {
  for (;;) {
    for (int lane = 0; lane < lanes; lane++) {
      step(wave[lane]);
      if (wave[lane].stop != wave->stop) return "the lanes of a wave parted before a barrier or WMMA";
    }
    if (wave->stop == Stop::wave_barrier) continue;
    if (wave->stop != Stop::wmma) return nullptr;
    if (lanes != WAVE) return "WMMA in a partial wave";
    if (const char* fault = multiply(wave)) return fault;
  }
}

static const char* run_workgroup(const Launch& launch, unsigned x, unsigned y, unsigned z) {
  memset(launch.twin.lds[0], 0xff, launch.twin.lds[1] - launch.twin.lds[0]);
  for (unsigned at = 0; at < launch.threads; at++) (Lane&)fibers[at] = {at, {x, y, z}};
  do {
    for (unsigned first = 0; first < launch.threads; first += WAVE) {
      const int lanes = launch.threads - first < WAVE ? launch.threads - first : WAVE;
      if (const char* fault = run_wave(fibers + first, lanes)) return fault;
      if (fibers[first].stop != fibers->stop) return "a wave ended while another waits at a barrier";
    }
  } while (fibers->stop != Stop::end);
  return nullptr;
}

static bool run(const Launch& launch) {
  running = &launch;
  for (unsigned z = 0; z < launch.grid[2]; z++)
    for (unsigned y = 0; y < launch.grid[1]; y++)
      for (unsigned x = 0; x < launch.grid[0]; x++)
        if (const char* fault = run_workgroup(launch, x, y, z)) {
          fprintf(stderr, "stand-in HIP: %s\n", fault);
          for (Fiber& fiber : fibers) fiber.exists = false;
          return false;
        }
  return true;
}
