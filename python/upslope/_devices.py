from upslope import _core


class compute_on:
    """Makes ops on the host's tensors run on `device`, such as "npu:1", with copies there and back.

    It holds for the whole process from the call on, or in a `with` statement until its end.
    """

    def __init__(self, device: str) -> None:
        self._before = _core.compute_on(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _core.compute_on(self._before)
