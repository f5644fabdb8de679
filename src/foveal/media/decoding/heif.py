"""A HEIC file as a Pillow image, which is decoded when it is loaded."""

from typing import Any

from PIL import Image

from foveal.media.decoding.process import DecoderProcess

_decoder = DecoderProcess("heif", "pillow_heif")


class HeifImage(Image.Image):
    format = "HEIF"

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._data = data
        header, _ = _decoder.ask(data, decodes=False)
        self._mode, self._size = header["mode"], tuple(header["size"])
        self.n_frames = header["images"]
        self.info = {"icc_profile": bytes.fromhex(header["profile"]), "cicp": header["cicp"]}

    def load(self) -> Any:
        if self._data:
            header, pixels = _decoder.ask(self._data, decodes=True)
            image = Image.frombytes(header["mode"], tuple(header["size"]), pixels)
            self.im, self._mode, self._size, self._data = image.im, image.mode, image.size, b""
        return super().load()
