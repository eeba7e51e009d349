"""Importing the compiler leaves an application's garbage collector as it found it."""

import gc

from anygpu.guest import importing


def test_what_an_import_makes_is_old_but_not_frozen():
    with importing():
        made = [[]]
    assert gc.isenabled() and any(each is made for each in gc.get_objects(generation=2))


def test_what_the_application_froze_stays_frozen():
    own = [[]]
    gc.freeze()
    try:
        with importing():
            pass
        assert not any(each is own for each in gc.get_objects())
    finally:
        gc.unfreeze()
