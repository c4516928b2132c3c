"""A platform on which vLLM chooses kernels as it does on an NVIDIA GPU, while its tensors are on the CPU."""

from contextlib import contextmanager
from unittest.mock import patch

import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

import warploom as wl


class SimulatedGpu(Platform):
    _enum, dispatch_key, dist_backend = PlatformEnum.UNSPECIFIED, "CPU", "gloo"
    device_name = device_type = "cpu"
    capability = DeviceCapability(9, 0)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cls.capability

    @classmethod
    def get_device_name(cls, device_id=0):
        return "simulated"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def supports_fp8(cls):
        return cls.has_device_capability(89)

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "plain_kernels.Backend"

    @classmethod
    def get_device_communicator_cls(cls):
        return "plain_kernels.Communicator"

    @classmethod
    def import_kernels(cls):
        pass


vllm.platforms.current_platform = SimulatedGpu()


@contextmanager
def nvidia(target):
    """It is one only while layers are made and run, since vLLM would load CUDA libraries when imported on one."""
    capability = DeviceCapability(*divmod(int(target.removeprefix("sm_").removesuffix("a")), 10))
    with patch.multiple(SimulatedGpu, _enum=PlatformEnum.CUDA, capability=capability), wl.simulate(target, sms=2):
        yield
