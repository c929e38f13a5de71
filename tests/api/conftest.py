from tests.runtime.conftest import loop_name, runtime

__all__ = ["loop_name", "runtime"]
