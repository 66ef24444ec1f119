"""Default parameter values. This module imports nothing, so `--help` can show them quickly."""

METHOD_NAMES = ("fusion", "bands", "vimgr", "iospm", "gei")
METHOD = "fusion"

# Identification and verification.
FPIR = 0.05  # false positive identification rate: the fraction of impostor probes that match
FMR = 0.01  # false match rate: the fraction of impostor claims that are accepted
TOP = 5  # candidates per probe

# VI-MGR.
SCALES = (3.0, 16.0, 21.0)  # the sigmas of equation 7, chosen in section 3.3
SCALE_HEIGHT = 240  # the GEI height, in pixels, to which those sigmas refer
N_SUBSPACES = 300  # L, section 4.1
SUBSPACE_DIM = 16  # N, section 4.1
RIDGE = 1e-2  # not in the paper, whose equation 14 is singular on blurred images

# IOSPM, whose paper gives no values.
N_CLUSTERS = 100  # N_t in equation 2
BLUR = 2.0  # pixels
STEPS = (4, 4, 1)  # the lattice spacing of section II-B: x and y in pixels, t in frames
SMOOTHNESS = 1.0  # lambda_S in equation 10
BACKGROUND = 0.02  # lambda_B in equation 11; at 1 it lowers a body's estimated speed by a fifth
PIXEL_HEIGHT = 128  # the frame height to which those pixel lengths refer

# Training. These values reproduce the shipped weights.
TRAINING_STEPS = 10_000
TRAINING_SUBJECTS = 60_000  # synthetic
TRAINING_BATCH_SUBJECTS = 64
TRAINING_WIDTH = 32  # channels of the first layer
LEARNING_RATE = 3e-3
FINE_TUNING_LR_FACTOR = 0.1
TRAINING_EPOCHS, FINE_TUNING_EPOCHS = 100, 20  # for a data directory
MIN_TRAINING_STEPS = 100  # for a data directory
