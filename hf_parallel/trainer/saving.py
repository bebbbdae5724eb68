from pathlib import Path

from hf_parallel.trainer.steps import Steps
from hf_parallel.weights.export import export


class Saving(Steps):
    def _save(self, output_dir=None, state_dict=None):
        stock = super()._save
        if self._parallel is None:
            return stock(output_dir, state_dict)
        export(self._parallel.weights, Path(output_dir), lambda f, t: stock(str(f), t), writes=self.args.should_save)
