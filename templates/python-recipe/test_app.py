import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "sdk"))

import app
from recipec import Problem
from recipec.testing import FakeHost


class BuildTest(unittest.TestCase):
    def test_the_parameters_size_the_model(self) -> None:
        host = FakeHost()
        host.file("data", "corpus.txt", "Once upon a time")
        blocks = host.build(app.build, layers=3, heads=2)["model"]["decoder"]["blocks"]
        self.assertEqual((blocks["layers"], blocks["width"]), (3, 32))

    def test_it_asks_for_data(self) -> None:
        with self.assertRaisesRegex(Problem, "missing-input"):
            FakeHost().build(app.build)
