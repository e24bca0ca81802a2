"""Makes compiled model files."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from enum import IntFlag
from pathlib import Path
from typing import Any, BinaryIO

from ort_host._process.forks import delay_forks
from ort_host._process.interruptions import raise_if_interrupted
from ort_host._process.system import replace_mapped
from ort_host.errors import Error, Fail, InvalidArgument
from ort_host.onnx_io.sources import ModelSource
from ort_host.sdk import Run
from ort_host.session.config import COMPILED_PATH
from ort_host.session.model.loaded import LoadedModel
from ort_host.session.options import SessionOptions
from ort_host.session.saved.compiled_file import CompiledFile, write_compiled
from ort_host.session.saved.keys import objection
from ort_host.session.selection import Request, read_requests

Examples = Sequence[Mapping[str, Any]]


class OrtCompileApiFlags(IntFlag):
    NONE = 0
    ERROR_IF_NO_NODES_COMPILED = 1
    ERROR_IF_OUTPUT_FILE_EXISTS = 2


class ModelCompiler:
    """Compiles a model for sessions with these options, and with the providers that were added to them.

    Providers compile for the `example_inputs`, each a feed, or else for the usual sizes of the model's inputs.
    Of onnxruntime's further arguments only `flags` has an effect: the result is always one file that holds everything.
    """

    def __init__(
        self,
        sess_options: SessionOptions,
        input_model_path_or_bytes: ModelSource,
        embed_compiled_data_into_model: bool = False,
        external_initializers_file_path: object = None,
        external_initializers_size_threshold: int = 0,
        flags: int = OrtCompileApiFlags.NONE,
        *args: object,
        example_inputs: Examples = (),
        **kwargs: object,
    ) -> None:
        if not isinstance(sess_options, SessionOptions):
            raise TypeError(f"sess_options is a SessionOptions, not {type(sess_options).__name__}")
        self._options, self._source = sess_options._snapshot(), input_model_path_or_bytes
        self._requests = read_requests(sess_options._providers, None)
        self._examples = [example_inputs] if isinstance(example_inputs, Mapping) else example_inputs
        self._flags = OrtCompileApiFlags(flags)

    def compile_to_file(self, output_model_path: str | os.PathLike[str] | None = None) -> None:
        """The default path is the model's, with `_ctx` before the suffix. A file that is there is replaced whole."""
        save_compiled_model(self._source, self._options, self._requests, output_model_path, self._examples, self._flags)

    def compile_to_bytes(self) -> bytes:
        stream = io.BytesIO()
        _write(_compile(self._source, self._options, self._requests, self._examples, self._flags), stream)
        return stream.getvalue()

    def compile_to_stream(self, write_function: Callable[[bytes], object]) -> None:
        write_function(self.compile_to_bytes())


def save_compiled_model(
    source: ModelSource,
    options: SessionOptions,
    requests: Sequence[Request],
    path: str | os.PathLike[str] | None = None,
    examples: Examples = (),
    flags: OrtCompileApiFlags = OrtCompileApiFlags.NONE,
) -> None:
    with delay_forks():
        import tempfile

    target = Path(path or options._config.get(COMPILED_PATH) or _beside(source))
    if isinstance(source, str | os.PathLike) and target.resolve() == Path(source).resolve():
        raise InvalidArgument(f"the compiled model would replace the model {target} itself. Name another file.")
    if OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS in flags and target.exists():
        raise Fail(f"the compiled model {target} exists already")
    try:
        # Sessions may have mapped the old file, so it is never written into.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".", ignore_cleanup_errors=True) as scratch:
            with Path(scratch, "unfinished").open("wb") as file:
                _write(_compile(source, options, requests, examples, flags), file)
            replace_mapped(file.name, os.fspath(target))
    except OSError as error:
        raise_if_interrupted(error)
        raise Fail(f"cannot write the compiled model {target}: {error.strerror}") from error


def _beside(source: ModelSource) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgument(f"the model has no path, so give one for the compiled model, or set {COMPILED_PATH}")
    return Path(source).with_name(f"{Path(source).stem}_ctx.onnx")


def _compile(
    source: ModelSource,
    options: SessionOptions,
    requests: Sequence[Request],
    examples: Examples,
    flags: OrtCompileApiFlags,
) -> LoadedModel:
    with delay_forks():
        from ort_host.session.model.generated import usual_feeds

    if reason := objection(options, requests):
        raise InvalidArgument(f"a compiled model cannot hold a session with {reason}")
    model = LoadedModel(source, options._snapshot(), requests, None, for_file=True)
    signature, is_compiled = model.signature, any(part.is_compiled for part in model.prepared.assignments)
    if OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED in flags and not is_compiled:
        raise Fail("no provider compiled any node of the model")

    def run(feeds: Mapping[str, Any]) -> None:
        model.prepared.run(signature.check_feeds(feeds), signature.output_names, Run())

    for feeds in examples:
        run(feeds)
    attempts = [] if examples else usual_feeds({name: signature.input_types[name] for name in signature.required})
    failures = []
    for generate in attempts:
        try:
            run(generate())
        except Error as error:
            raise_if_interrupted(error)
            failures.append(error)
    if attempts and len(failures) == len(attempts):
        message = "the model does not run on made-up inputs, so its first run will compile. Give example inputs: %s"
        model.runtime.logger.warning(message, failures[0])
    return model


def _write(model: LoadedModel, file: BinaryIO) -> None:
    saved = model.snapshot.encode() if model.snapshot else None
    if saved is None:
        raise Fail("the model cannot be saved, because a provider failed to compile its part or cannot save it")
    source = model.origin.source()
    data_files: Mapping[str, str | bytes] = {**model.origin.data_files, **model.options._data_files}
    if compiled := CompiledFile.sniff(source):
        source, data_files = compiled.model()
    write_compiled(file, source, data_files, model.setting(), saved)
    model.origin.check_read_whole()
