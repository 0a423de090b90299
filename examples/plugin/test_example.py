from d4r.testing import BackendSuite


class TestExample(BackendSuite):
    backend = "example"
