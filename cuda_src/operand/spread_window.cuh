// One axis of a convolution or of its adjoint, as ckarray/_plan/narrow/layer.py states it.
#pragma once
#include "tile/containers.cuh"

// An adjoint sees its input spread out, with gaps that no tap is multiplied by.
template <class Config, int Axis>
struct Along {
  static constexpr int taps = Config::Taps::at(Axis), stride = Config::Strides::at(Axis);
  static constexpr int dilation = Config::Dilations::at(Axis), spread = Config::Spreads::at(Axis);

  static CK_DEVICE constexpr u32 position(int output, int tap) {
    return output * stride + tap * dilation + Config::Phases::at(Axis);
  }
  static CK_DEVICE constexpr bool meets(int output, int tap) { return position(output, tap) % spread == 0; }
  static CK_DEVICE constexpr int input(int output, int tap) { return position(output, tap) / spread; }

  // The tap through which `output` reads `input`, or else a negative number.
  static CK_DEVICE constexpr int tap(int output, int input, int count = taps) {
    const int distance = input * spread - int(position(output, 0));
    return distance % dilation || distance / dilation >= count ? -1 : distance / dilation;
  }

  // The first input of a block or a thread, which starts on a multiple of the spread.
  template <class T>
  static CK_DEVICE T start(T output) {
    return Word<sizeof(T)>(output) / spread * stride;
  }
};
