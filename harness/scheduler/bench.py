"""A selection's images as they lie in the store, and the loop that takes them through a job."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from ..data.selection import Sample, Selection, check_each
from ..store import schema
from ..store.ledger import Ledger
from .executor import Chunk, Executor
from .jobs import Job, Picture, Result

Images = Mapping[int, tuple[int, str]]
"""By sample: the row that a result will belong to, and the name of the image to work on."""


class Bench:
    def __init__(self, selection: Selection, ledger: Ledger, executor: Executor, batch_size: int) -> None:
        self.selection = selection
        self.ledger = ledger
        self.workspace = ledger.workspace
        self._executor = executor
        self._batch_size = batch_size
        self.samples: dict[int, Sample] = {}
        """By id in the store, in the selection's order."""
        self.clean_images: dict[int, str] = {}

    def admit(self, clean_record: Mapping[str, object]) -> int:
        """Decode, resize and store each image that is new. Return the id of the method "clean"."""
        ledger, selection = self.ledger, self.selection
        ids = ledger.find(schema.samples, [sample.key for sample in selection.samples])

        def stored(sample: Sample) -> dict[str, object]:
            image = self.workspace.write_image(selection.clean_png(sample))
            return {
                "key": sample.key,
                "name": sample.id,
                "image": image,
                "label": sample.label,
                "target": sample.target,
            }

        new = [sample for sample in selection.samples if sample.key not in ids]
        ids |= zip(
            (sample.key for sample in new), ledger.add(schema.samples, check_each(stored, new)), strict=True
        )
        self.samples = {ids[sample.key]: sample for sample in selection.samples}
        (clean,) = ledger.add(schema.methods, [clean_record])
        ledger.add_clean_examples(clean)
        self.clean_images = {sample: image for sample, (_, image) in ledger.images(clean).items()}
        return clean

    def pictures(self, images: Images, with_clean: bool = False) -> Iterator[Picture]:
        """Those of the images that belong to the selection, read one by one."""
        read = self.workspace.read_image
        for number, sample in self.samples.items():
            if number in images:
                row, image = images[number]
                clean = read(self.clean_images[number]) if with_clean else b""
                yield Picture(
                    row, sample.id, sample.identity, sample.label, sample.target, read(image), clean
                )

    def count(self, images: Images) -> int:
        return len(images.keys() & self.samples.keys())

    def run(
        self, job: Job, pictures: Iterable[Picture], advance: Callable[[int], None], most: int | None = None
    ) -> Iterator[Chunk]:
        """Each chunk's results, with any new image already written and named under "image"."""
        for chunk in self._executor.run(job, pictures, min(self._batch_size, most or self._batch_size)):
            yield [(picture, self._written(result)) for picture, result in chunk]
            advance(len(chunk))

    def _written(self, result: Result) -> Result:
        return {**result, "image": self.workspace.write_image(result["png"])} if "png" in result else result
