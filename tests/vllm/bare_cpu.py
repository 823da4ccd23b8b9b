from vllm.platforms.cpu import CpuPlatform


class BareCpu(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        pass

    @classmethod
    def import_kernels(cls):
        pass
