"""PyTorch optimizers that evaluate the gradient at a perturbed point."""

# Each name is imported on first use, so that `flatstep --help` does not import torch.
__lazy_modules__ = [
    "flatstep",
    "flatstep.engine.accumulation",
    "flatstep.engine.cuda_graph",
    "flatstep.engine.optimizer",
    "flatstep.engine.pass_runner",
    "flatstep.engine.statistics",
    "flatstep.engine.step_context",
    "flatstep.engine.vector",
    "flatstep.errors",
    "flatstep.experiments.config",
    "flatstep.experiments.config_file",
    "flatstep.experiments.inference.classifier",
    "flatstep.experiments.inference.predict",
    "flatstep.experiments.probing.options",
    "flatstep.experiments.probing.probe",
    "flatstep.experiments.reports.report",
    "flatstep.experiments.sweeps.sweep",
    "flatstep.experiments.training.results",
    "flatstep.experiments.training.train",
    "flatstep.methods.asam",
    "flatstep.methods.cssam",
    "flatstep.methods.curvature",
    "flatstep.methods.friendly_sam",
    "flatstep.methods.gsam",
    "flatstep.methods.looksam",
    "flatstep.methods.momentum_sam",
    "flatstep.methods.noise",
    "flatstep.methods.parameter_filters",
    "flatstep.methods.perturbed_sgd",
    "flatstep.methods.sam",
    "flatstep.methods.sam_sps",
    "flatstep.methods.unified_sam",
    "flatstep.methods.usam",
    "flatstep.methods.wsam",
    "flatstep.theory.minimization",
]

from flatstep import diagnostics, theory
from flatstep.engine.accumulation import accumulate
from flatstep.engine.cuda_graph import CapturedStep
from flatstep.engine.optimizer import Method
from flatstep.engine.pass_runner import is_replay
from flatstep.engine.statistics import StepRecord
from flatstep.engine.step_context import Passes, Point, Step, Update
from flatstep.engine.vector import Vector
from flatstep.errors import DivergenceError, InputError, SkippedStepWarning
from flatstep.experiments.config import Settings
from flatstep.experiments.config_file import read_config
from flatstep.experiments.inference.classifier import Classifier, load_model
from flatstep.experiments.inference.predict import predict
from flatstep.experiments.probing.options import ProbeOptions
from flatstep.experiments.probing.probe import probe
from flatstep.experiments.reports.report import report
from flatstep.experiments.sweeps.sweep import sweep
from flatstep.experiments.training.results import Result
from flatstep.experiments.training.train import train
from flatstep.methods.asam import ASAM
from flatstep.methods.cssam import CSSAM
from flatstep.methods.curvature import ConstantCurvature, GradientCurvature, LossCurvature
from flatstep.methods.friendly_sam import FriendlySAM
from flatstep.methods.gsam import GSAM
from flatstep.methods.looksam import LookSAM
from flatstep.methods.momentum_sam import MomentumSAM
from flatstep.methods.noise import Gaussian, GradientNoise, Noise, UniformBall
from flatstep.methods.parameter_filters import norm_parameters
from flatstep.methods.perturbed_sgd import PerturbedSGD
from flatstep.methods.sam import SAM
from flatstep.methods.sam_sps import SAMSPS
from flatstep.methods.unified_sam import UnifiedSAM
from flatstep.methods.usam import USAM
from flatstep.methods.wsam import WSAM
from flatstep.theory.minimization import Minimization, minimize

__all__ = [
    "ASAM",
    "CSSAM",
    "GSAM",
    "SAM",
    "SAMSPS",
    "USAM",
    "WSAM",
    "CapturedStep",
    "Classifier",
    "ConstantCurvature",
    "DivergenceError",
    "FriendlySAM",
    "Gaussian",
    "GradientCurvature",
    "GradientNoise",
    "InputError",
    "LookSAM",
    "LossCurvature",
    "Method",
    "Minimization",
    "MomentumSAM",
    "Noise",
    "Passes",
    "PerturbedSGD",
    "Point",
    "ProbeOptions",
    "Result",
    "Settings",
    "SkippedStepWarning",
    "Step",
    "StepRecord",
    "UnifiedSAM",
    "UniformBall",
    "Update",
    "Vector",
    "accumulate",
    "diagnostics",
    "is_replay",
    "load_model",
    "minimize",
    "norm_parameters",
    "predict",
    "probe",
    "read_config",
    "report",
    "sweep",
    "theory",
    "train",
]
