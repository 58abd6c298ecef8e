"""The small model on MLServer: `python on_mlserver.py PORT WORKERS`."""

import sys

import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Echo(MLModel):
    async def predict(self, payload):
        values = NumpyCodec.decode_input(payload.inputs[0]) + 1
        outputs = [NumpyCodec.encode_output("Y", values)]
        return InferenceResponse(model_name=self.name, outputs=outputs)


if __name__ == "__main__":
    settings = Settings(
        host="127.0.0.1",
        http_port=int(sys.argv[1]),
        grpc_port=0,
        metrics_endpoint=None,
        parallel_workers=int(sys.argv[2]),
        debug=False,  # no access log
    )
    model = ModelSettings(name="echo", implementation="on_mlserver.Echo")

    async def serve():
        await MLServer(settings).start([model])

    uvloop.run(serve())
