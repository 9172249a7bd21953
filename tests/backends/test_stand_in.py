import pytest

from tests.backends import stand_in_tensorrt
from tests.plugins.tensorrt import bindings

CLASSES = "Builder IBuilderConfig ICudaEngine IExecutionContext INetworkDefinition OnnxParser Runtime"


@pytest.mark.parametrize("name", CLASSES.split())
def test_the_real_class_has_each_member_of_the_stand_in(name):
    real, members = getattr(bindings.modules()["tensorrt"], name), vars(getattr(stand_in_tensorrt, name))
    assert [each for each in members if each[0] != "_" and not hasattr(real, each)] == []
