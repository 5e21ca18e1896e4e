"""moto's S3 server on loopback, counting the bytes that it serves and failing when told to."""

import logging
import threading
from contextlib import contextmanager

import boto3
from botocore.config import Config
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET = "AKIATESTONLY0000", "test-only-secret-value"


class S3:
    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.served_nbytes, self.requests = 0, []
        self.fault = lambda request: None
        """Gives None, an HTTP status, or "short" for half of the body."""

    def __call__(self, environ, start_response):
        request = Request(environ, shallow=True)
        self.requests.append((request.method, request.path, request.query_string.decode()))
        fault = self.fault(request)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[fault]
            body = f"<Error><Code>{code}</Code><Message>{code} for {KEY}</Message></Error>"
            return Response(body, fault)(environ, start_response)
        response = Response.from_app(self._moto, environ, buffered=True)
        if "Range" in request.headers:
            if fault == "short":
                response.set_data(response.get_data()[: len(response.get_data()) // 2])
            self.served_nbytes += len(response.get_data())
        elif request.method == "GET" and not request.query_string:
            self.served_nbytes += len(response.get_data())
        return response(environ, start_response)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.client.put_object(
                    Bucket="bucket", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes()
                )
        return f"s3://bucket/{prefix}"

    def contents(self, prefix):
        listed = self.client.list_objects_v2(Bucket="bucket", Prefix=f"{prefix}/").get("Contents", [])
        read = lambda key: self.client.get_object(Bucket="bucket", Key=key)["Body"].read()  # noqa: E731
        return {each["Key"].removeprefix(f"{prefix}/"): read(each["Key"]) for each in listed}


@contextmanager
def running_s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3()
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    s3.env = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    s3.client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=url,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=Config(proxies={}),
    )
    s3.client.create_bucket(Bucket="bucket")
    try:
        yield s3
    finally:
        server.shutdown()
