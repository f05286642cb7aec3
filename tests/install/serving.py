import json
import re
import subprocess
from http.client import HTTPConnection


def served(command, image, **options):
    """Start `upsnet serve`, post an image, stop the server, and return its answer."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            printed = ""
            while not (port := re.search(r"http://127\.0\.0\.1:(\d+)", printed)):
                printed += (line := server.stderr.readline())
                assert line, printed
            connection = HTTPConnection("127.0.0.1", int(port[1]))
            connection.request("POST", "/v1/segment", image.read_bytes())
            with connection.getresponse() as response:
                status, answer = response.status, json.load(response)
            connection.close()
        finally:
            server.terminate()
            printed += server.stderr.read()
    assert (status, server.returncode) == (200, 0), printed
    return answer
