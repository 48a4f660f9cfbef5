import pytest

from tests.decoders import open_decoder


@pytest.fixture(params=["reference", "cpu"])
def decoder_for(request):
    """Opens a checkpoint on each backend that runs here; tests/gpu holds the GPU's to the reference."""
    opened = []

    def open_on_backend(path, **options):
        opened.append(open_decoder(path, request.param, **options))
        return opened[-1]

    yield open_on_backend
    for decoder in opened:
        decoder.close()
