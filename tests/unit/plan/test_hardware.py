import pytest

from laoyao.plan.hardware import get_gpu_by_name


@pytest.mark.parametrize(
    ("name", "expected_tflops"),
    [
        ("NVIDIA H200", 989),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA B300 SXM6 AC", 2250),
        ("NVIDIA GB200", 2500),
        ("NVIDIA GB300", 2500),
    ],
)
def test_gpu_name_selects_peak_flops_of_its_variant(name, expected_tflops):
    assert get_gpu_by_name(name).peak_flops == expected_tflops * 1e12
