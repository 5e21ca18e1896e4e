"""Object stores to publish to. Each calls `on_change` before and after every request that changes it.

Three small ones make an object visible at different moments. The others are real back ends that talk to a server on
loopback: moto, and the emulators that `scripts/check-stores` starts.
"""

import http.client
import logging
import os
import threading
from contextlib import contextmanager

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response


class Store:
    def __init__(self, root, read_all, put):
        self.root, self.contents, self.put = root, read_all, put
        self.is_busy = False
        """Whether reads are answered with 503."""
        self.on_change = lambda has_happened: None
        """May raise PermissionError, which the store turns into its own refusal."""
        self._lock = threading.RLock()

    @contextmanager
    def changing(self):
        with self._lock:
            self.on_change(False)
            yield
            self.on_change(True)


class _Upload(AbstractBufferedFile):
    sent = b""

    def _upload_chunk(self, final=False):
        with self.fs.store.changing():
            self.sent += self.buffer.getvalue()
            if self.fs.visible_at == "write":
                self.fs.objects[self.path] = self.sent[: len(self.sent) // 2]
        if final and (self.autocommit or self.fs.visible_at != "commit"):
            self._show()

    def _show(self):
        with self.fs.store.changing():
            self.fs.objects[self.path] = self.sent

    def commit(self):
        if self.fs.visible_at == "commit":
            self._show()


class _Objects(AbstractFileSystem):
    cachable = False

    def ls(self, path, detail=True, **_):
        below = [name.removeprefix(f"{path}/") for name in list(self.objects) if name.startswith(f"{path}/")]
        return [self.info(f"{path}/{name}") for name in {name.partition("/")[0] for name in below}]

    def info(self, path, **_):
        if self.store.is_busy:
            raise OSError("503")
        if path in self.objects:
            return {"name": path, "type": "file", "size": len(self.objects[path])}
        if not any(name.startswith(f"{path}/") for name in list(self.objects)):
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory", "size": 0}

    def cat_file(self, path, start=None, end=None, **_):
        return self.objects[path][start:end]

    def rm_file(self, path):
        with self.store.changing():
            self.objects.pop(path, None)

    def _open(self, path, mode, block_size, autocommit, **_):
        return _Upload(self, path, mode, block_size, autocommit)


class _Copying(_Objects):
    def cp_file(self, source, target):
        with self.store.changing():
            self.objects[target] = self.objects[source]


class _Renaming(_Objects):
    def mv(self, source, target):
        with self.store.changing():
            self.objects[target] = self.objects.pop(source)


def small_store(visible_at):
    """At "commit" is as S3; at "close" is as Azure; at "write" is as a disk, which can rename and cannot copy."""
    objects = {}

    def read_all(prefix):
        start = f"bucket/{prefix}/"
        return {name.removeprefix(start): content for name, content in objects.items() if name.startswith(start)}

    store = Store(f"at{visible_at}://bucket", read_all, lambda name, data: objects.update({f"bucket/{name}": data}))
    members = {"protocol": f"at{visible_at}", "visible_at": visible_at, "objects": objects, "store": store}
    store.filesystem = type("Objects", (_Renaming if visible_at == "write" else _Copying,), members)
    fsspec.register_implementation(members["protocol"], store.filesystem, clobber=True)
    return store


class _Handler(WSGIRequestHandler):
    def make_environ(self):
        """werkzeug drops a header with an underscore in its name, and Azure's signature covers one."""
        return super().make_environ() | {"all_headers": dict(self.headers)}


@contextmanager
def serving(application):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True, request_handler=_Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()


def _proxy(store, port):
    """Passes requests on to the server at `port`, as `store` allows."""

    def forward(request, body):
        if request.method == "DELETE" and "upload_id" in request.args:
            return Response(status=499)  # as Google cancels an upload; the emulator never answers
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(request.method, request.environ["RAW_URI"], body, request.environ["all_headers"])
        answer = connection.getresponse()
        response = Response(answer.read(), answer.status)
        response.headers.clear()
        response.headers.extend(each for each in answer.getheaders() if each[0].lower() != "transfer-encoding")
        connection.close()
        return response

    @Request.application
    def application(request):
        body = request.get_data()
        if request.method in ("GET", "HEAD"):
            return Response("busy", 503) if store.is_busy else forward(request, body)
        try:
            with store.changing():
                return forward(request, body)
        except PermissionError:
            return Response("<Error><Code>AccessDenied</Code><Message>refused</Message></Error>", 403)

    return application


def _options(protocol, url):
    """Made-up credentials and an endpoint, so that no back end looks for either."""
    if protocol == "s3":
        return {"key": "test-only", "secret": "test-only", "endpoint_url": url}
    if protocol == "gs":
        return {"token": "anon", "project": "test-only", "endpoint_url": url}
    account = f"AccountName=testonly;AccountKey=dGVzdC1vbmx5;BlobEndpoint={url}/testonly"
    return {"connection_string": f"DefaultEndpointsProtocol=http;{account}"}


@contextmanager
def real_store(protocol, port):
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # or gcsfs asks Google what kind each bucket is
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", AWS_MAX_ATTEMPTS="1")
    direct = fsspec.filesystem(protocol, use_listings_cache=False, **_options(protocol, f"http://127.0.0.1:{port}"))
    if not direct.exists("bucket"):
        direct.mkdir("bucket")

    def read_all(prefix):
        direct.invalidate_cache()
        return {
            name.removeprefix(f"bucket/{prefix}/"): direct.cat_file(name) for name in direct.find(f"bucket/{prefix}/")
        }

    def put(name, data):
        with direct.open(f"bucket/{name}", "wb") as file:
            file.write(data)

    store = Store(f"{protocol}://bucket", read_all, put)
    with serving(_proxy(store, port)) as url, pytest.MonkeyPatch.context() as patch:
        # Their own retries would take minutes, and hide ours.
        if protocol == "abfs":
            patch.setattr("azure.storage.blob._shared.policies.StorageRetryPolicy.increment", lambda *_, **__: False)
        elif protocol == "gs":
            patch.setattr("gcsfs.retry.is_retriable", lambda *_, **__: False)
        else:
            patch.setattr(type(direct), "retries", 1)
        patch.setitem(fsspec.config.conf, protocol, _options(protocol, url))
        yield store
