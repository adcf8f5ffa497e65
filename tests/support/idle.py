"""A device for tests of the host's side of a call."""

import numpy as np

from tests.emulator import EmulatedDevice


class IdleArray(np.ndarray):
    pass


class IdleDevice(EmulatedDevice):
    """Plans and packs arguments, but compiles and runs nothing."""

    launches = 0
    capturing = False

    def address(self, array):
        return array.__array_interface__["data"][0]

    def empty(self, shape, dtype):
        return IdleArray(shape, dtype)

    def is_capturing(self):
        return self.capturing

    def launcher(self, launch, record):
        def start():
            self.launches += 1

        return start
