"""`anygpu.install()`: the provider in every onnxruntime session of a program that does not name it.

It replaces two methods of onnxruntime's class, rather than the class, so it does not matter how that was imported.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from anygpu.device.discovery import NoDevice, check_name, is_automatic, open_device
from anygpu.execute.fallbacks import FallbackWarning

from . import NAME, register_for
from .abi import immortal
from .options import PREFIX, read_options
from .session import our_message

OPT_OUT = "anygpu.install"  # A session whose config entry of this name is "0" is left alone.
STANDBY = "_anygpu_standby"  # The attribute of a session that we were put into.

_installed: dict[str, str] = {}
_lock = threading.Lock()
_log = logging.getLogger("anygpu.install")
_log.setLevel(_log.level or logging.INFO)


def install(device: str = "gpu", precision: str = "fp32", **options: Any) -> None:
    """Put the provider first in every `onnxruntime.InferenceSession` that is made from now on.

    It takes the plugin's options, and touches no driver. A second call replaces the options of the first.
    """
    global _installed
    checked = checked_options(device=device, precision=precision, **options)
    from onnxruntime import InferenceSession

    with _lock:
        is_first, _installed = not _installed, checked
        if is_first:
            InferenceSession._create_inference_session = _creating(InferenceSession._create_inference_session)
            InferenceSession.run = _running(InferenceSession.run)


def checked_options(**options: Any) -> dict[str, str]:
    """The options as onnxruntime passes them on. A bad one is an error now, rather than a warning for each model."""
    texts = {name: str(value) for name, value in options.items() if value is not None}
    device, _ = _read(texts)
    check_name(device or "auto")
    return texts


def _read(options: Mapping[Any, Any]) -> Any:
    return read_options({f"{PREFIX}{name}": str(value) for name, value in options.items()})


class Standby:
    """The session that the program asked for. It is made only if a run of ours fails."""

    def __init__(self, create: Callable[[Any], None]) -> None:
        self._create = create
        self._session: Any = None
        self._process = os.getpid()
        self.has_taken_over = False

    def beside(self, ours: Any) -> Any:
        if self._session is None:
            from onnxruntime import InferenceSession

            if os.getpid() != self._process:
                # Its threads are lost to the fork, and ours will take their handles: freeing it would wait for those.
                immortal(ours._sess)
            session = object.__new__(InferenceSession)
            vars(session).update(vars(ours), _sess_options=ours._sess_options_initial)
            del vars(session)[STANDBY]
            self._create(session)
            self._session = session
        return self._session


def _creating(create: Callable[..., None]) -> Callable[..., None]:
    """onnxruntime calls this method from `__init__` and from `set_providers`."""

    @functools.wraps(create)
    def create_with_ours(session: Any, providers: Any, provider_options: Any, *others: Any, **named: Any) -> None:
        def create_as_asked(each: Any) -> None:
            create(each, providers, provider_options, *others, **named)

        vars(session).pop(STANDBY, None)
        if _has_opted_out(session._sess_options):
            return create_as_asked(session)
        asked, options = _split(providers, provider_options)
        device, parsed = _read(options)
        try:
            register_for(open_device(device).info.api)
            create(session, [(NAME, options), *asked], None, *others, **named)
        except Exception as error:
            reason = our_message(error) or " ".join(str(error).split())
            if not parsed.fallback:
                session.disable_fallback()  # onnxruntime would try again.
                raise
            create_as_asked(session)  # If the model itself is at fault, this raises what the program expects.
            is_general = isinstance(error, NoDevice) and is_automatic(device)
            _give_up(session, "running on the CPU" if is_general else f"cannot take {_label(session)}", reason)
            return
        if parsed.fallback:
            setattr(session, STANDBY, Standby(create_as_asked))
        _announce(session, _placement())

    return create_with_ours


def _running(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def run_or_stand_by(session: Any, *arguments: Any, **named: Any) -> Any:
        standby = vars(session).get(STANDBY)
        if standby and standby.has_taken_over:
            return run(standby.beside(session), *arguments, **named)
        try:
            return run(session, *arguments, **named)
        except Exception as error:
            reason = our_message(error)
            if not (standby and reason):
                raise
            results = run(standby.beside(session), *arguments, **named)  # If the inputs are at fault, this raises.
            standby.has_taken_over = True
            _give_up(standby.beside(session), f"cannot run {_label(session)}", reason)
            return results

    return run_or_stand_by


def _has_opted_out(session_options: Any) -> bool:
    try:
        return session_options is not None and session_options.get_session_config_entry(OPT_OUT) == "0"
    except RuntimeError:  # There is no such entry.
        return False


def _split(providers: Any, provider_options: Any) -> tuple[list[Any], dict[str, Any]]:
    """The program's other providers, and our options. Any that the program gives us itself come before install's."""
    from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

    everything = _Everything()  # onnxruntime warns of a missing provider when it makes the session: once is enough.
    asked = dict(zip(*check_and_normalize_provider_args(providers, provider_options, everything)))
    options = _installed | asked.pop(NAME, {})
    return list(asked.items()), options


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


def _label(session: Any) -> str:
    if session._model_path:
        return repr(os.path.basename(session._model_path))
    return f"a model of {len(session._model_bytes):,} bytes"


def _placement() -> str:
    from .provider import newest

    provider = newest()
    if not (provider and provider.partitions):
        return "onnxruntime's providers, since none of its nodes has a kernel"
    info = provider.engine.device.info
    left = f", but for {len(provider.left)} nodes that are left to onnxruntime" if provider.left else ""
    return f"{info.name} ({info.id}, {provider.options.precision}){left}"


def _give_up(session: Any, what: str, reason: str) -> None:
    warnings.warn(f"anygpu: {what}, because {reason}", FallbackWarning, stacklevel=1)
    _announce(session, session.get_providers()[0])


def _announce(session: Any, place: str) -> None:
    """A program that has not set up logging would show nothing at this level, so the line is then printed."""
    line = f"anygpu: {_label(session)} runs on {place}"
    if _log.hasHandlers():
        _log.info("%s", line)
    elif _log.isEnabledFor(logging.INFO) and sys.stderr:
        print(line, file=sys.stderr)
