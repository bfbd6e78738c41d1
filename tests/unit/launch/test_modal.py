"""The app definition, validated by the real Modal SDK without a connection."""

import modal
import pytest

from laoyao.config.cluster import load_cluster
from laoyao.launch.modal import build_app


@pytest.mark.parametrize("image", ["", "example/laoyao:nemo"])
def test_app_requests_the_resources_of_its_stage(image):
    cluster = load_cluster("modal").with_values({"image": image, "secrets": ["hub"]})
    volume = modal.Volume.from_name("laoyao", create_if_missing=True, version=2)
    _, function = build_app(cluster, "train", volume)
    function_info = function.info()
    assert function_info.gpus == [("H200", 8), ("H100", 8)]
    assert list(function_info.volumes) == ["/laoyao"]
    assert function_info.timeout == 24 * 3600
    assert function_info.max_retries == 3
