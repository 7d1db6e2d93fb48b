import threading

from tests.support import wait_until
from workbench.isolation import _gpu_lock


def test_the_gpu_lock_is_exclusive_and_taken_in_order():
    order = []

    def background():
        with _gpu_lock.gpu_lock():
            order.append("background")

    with _gpu_lock.gpu_lock(), _gpu_lock.gpu_lock():
        (thread := threading.Thread(target=background)).start()
        wait_until(lambda: len(_gpu_lock._waiting) == 2)
        order.append("before")
        _gpu_lock.yield_gpu_lock()
        order.append("after")
    thread.join()
    assert order == ["before", "background", "after"]
