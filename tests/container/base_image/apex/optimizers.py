"""Like Apex's own optimizers, these import anywhere and work only on a GPU."""


class FusedAdam:
    def __init__(self, *arguments, **options):
        raise RuntimeError("apex.optimizers.FusedAdam requires CUDA")


FusedSGD = FusedAdam
