import pytest

pytest.register_assert_rewrite("tests.compat.released")


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The folder of the released code."""
    from tests.compat.released import unpack

    return unpack(tmp_path_factory.mktemp("released"))
