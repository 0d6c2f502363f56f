"""The ACTS side of the tracking benchmarks. It needs no fitkit, so it can run in another Python environment.

Usage: python acts_peer.py JOB CLOCK OUTPUT.json, where JOB is a key of `JOBS` and CLOCK a function of `time`.
"""

import contextlib
import csv
import json
import sys
import tempfile
import time
from pathlib import Path

import acts
from acts import examples
from acts.examples import reconstruction, simulation

LEVEL, MUON, EVENT_COUNT = acts.logging.FATAL, acts.PdgParticle.eMuon, 6
TRACKS_PER_EVENT = 500
GENERIC_VOLUMES = (7, 8, 9, 12, 13, 14, 16, 17, 18)


class Callback(examples.IAlgorithm):
    """Calls `function` in each event, with the container "tracks" if `reads_tracks`."""

    def __init__(self, function, reads_tracks=False):
        super().__init__("callback", LEVEL)
        self.function, self.handles = function, []
        if reads_tracks:
            self.handles.append(examples.ReadDataHandle(self, examples.ConstTrackContainer, "tracks"))
            self.handles[0].initialize("tracks")

    def execute(self, context):
        self.function(*(handle(context.eventStore) for handle in self.handles))
        return examples.ProcessCode.SUCCESS


class Job:
    """A sequence of algorithms on simulated muons in `detector`, in a field of `tesla` along z."""

    def __init__(self, detector, tesla):
        self.detector, self.geometry = detector, detector.trackingGeometry()
        self.field = acts.ConstantBField(acts.Vector3(0, 0, tesla * acts.UnitConstants.T))
        self.sequencer = examples.Sequencer(events=EVENT_COUNT, numThreads=1, trackFpes=False, logLevel=LEVEL)
        self.random = examples.RandomNumbers(seed=1)

    def add_simulation(self, volumes, resolutions, momentum, eta, *gun_options, per_vertex=1, **options):
        """Add muon generation, scattering, digitisation and seeding."""
        sequencer, geometry, field, random = self.sequencer, self.geometry, self.field, self.random
        simulation.addParticleGun(
            sequencer, momentum, simulation.EtaConfig(-eta, eta), *gun_options,
            particleConfig=simulation.ParticleConfig(per_vertex, MUON, randomizeCharge=True),
            multiplicity=TRACKS_PER_EVENT // per_vertex, rnd=random, **options,
        )  # fmt: skip
        effects = ["emEnergyLossIonisation", "emEnergyLossRadiation", "emPhotonConversion"]
        sequencer.addAlgorithm(
            examples.FatrasSimulation(
                level=LEVEL, inputParticles="particles_generated_selected", outputSimHits="simhits",
                outputParticles="particles_simulated", randomNumbers=random, trackingGeometry=geometry,
                magneticField=field, generateHitsOnSensitive=True, emScattering=True,
                **dict.fromkeys(effects, False),
            )
        )  # fmt: skip
        for alias in ("particles", "particles_simulated_selected", "particles_selected"):
            sequencer.addWhiteboardAlias(alias, "particles_simulated")
        smearing = [
            {"index": k, "mean": 0.0, "stddev": x, "type": "Gauss"} for k, x in enumerate(resolutions)
        ]
        header = {"format-version": 0, "value-identifier": "digitization-configuration"}
        entries = [{"volume": volume, "value": {"smearing": smearing}} for volume in volumes]
        path = Path("smearing.json")
        path.write_text(json.dumps({"acts-geometry-hierarchy-map": header, "entries": entries}))
        simulation.addDigitization(sequencer, geometry, field, path, rnd=random)
        reconstruction.addSeeding(
            sequencer, geometry, field, seedingAlgorithm=reconstruction.SeedingAlgorithm.TruthSmeared,
            trackSmearingSigmas=reconstruction.TrackSmearingSigmas(0.1, 0, 0, 0.1, 0, 0, 0, 2e-3, 2e-3, 0.05),
            initialSigmas=[1, 1, 0.02, 0.02, 0.5, acts.UnitConstants.ns],
            particleHypothesis=acts.ParticleHypothesis.muon, rnd=random,
        )  # fmt: skip

    def build_track_fit(self):
        geometry, field, level = self.geometry, self.field, LEVEL
        fitter = examples.makeKalmanFitterFunction(
            geometry, field, multipleScattering=True, energyLoss=False, reverseFilteringMomThreshold=0.0,
            reverseFilteringCovarianceScaling=100.0,
            freeToBoundCorrection=examples.FreeToBoundCorrection(False),
            chi2Cut=float("inf"), useJosephFormulation=False, level=level,
        )  # fmt: skip
        return examples.TrackFittingAlgorithm(
            level=level, inputMeasurements="measurements", inputProtoTracks="truth_particle_tracks",
            inputInitialTrackParameters="estimatedparameters", outputTracks="tracks", fit=fitter,
            pickTrack=-1, calibrator=examples.makePassThroughCalibrator(),
            referenceSurface=acts.Surface.createPerigee(acts.Vector3(0, 0, 0)),
        )  # fmt: skip

    def run_events(self, timed_algorithm, writers=(), min_track_count=0):
        """Return the "seconds" of the fastest event per track, and the tracks of the complete events."""
        clock, timestamps = getattr(time, sys.argv[2]), []
        results = {"hits": [], "perigees": [], "covariances": []}

        def collect_tracks(tracks):
            for track in tracks if len(tracks) >= min_track_count else ():
                hits = [list(s.effectiveCalibrated) for s in track.trackStatesReversed if s.hasCalibrated]
                results["hits"].append(hits[::-1])
                results["perigees"].append([track.parameters[k] for k in range(5)])
                results["covariances"].append([[track.covariance[i, j] for j in range(5)] for i in range(5)])

        start, stop = (Callback(lambda: timestamps.append(clock())) for _ in range(2))
        algorithms = [start, timed_algorithm, stop, Callback(collect_tracks, reads_tracks=True)]
        for algorithm in algorithms:
            self.sequencer.addAlgorithm(algorithm)
        for writer in writers:
            self.sequencer.addWriter(writer)
        self.sequencer.run()
        seconds = min(b - a for a, b in zip(timestamps[::2], timestamps[1::2], strict=True))
        return results | {"seconds": seconds / TRACKS_PER_EVENT}


def fit_telescope_tracks():
    options = {"stereos": [0] * 10, "bounds": [1000, 1000], "thickness": 0.3, "rotDirection": 0}
    job = Job(examples.TelescopeDetector(positions=list(range(50, 501, 50)), logLevel=LEVEL, **options), 1)
    momentum = simulation.MomentumConfig(1.0, 10.0, transverse=False)
    job.add_simulation([1], (0.05, 0.02), momentum, 0.3, simulation.PhiConfig(-0.3, 0.3))
    return job.run_events(job.build_track_fit())


def fit_module_tracks():
    job = Job(examples.GenericDetector(logLevel=LEVEL), 2)
    job.add_simulation(GENERIC_VOLUMES, (0.015, 0.05), simulation.MomentumConfig(1.0, 10.0, True), 0.55)
    return {"seconds": job.run_events(job.build_track_fit())["seconds"]}


def fit_vertices():
    job = Job(examples.GenericDetector(logLevel=LEVEL), 2)
    positions = examples.GaussianVertexGenerator(acts.Vector4(1, 1, 30, 0), acts.Vector4(0, 0, 0, 0))
    momentum = simulation.MomentumConfig(1.0, 10.0, transverse=True)
    job.add_simulation(GENERIC_VOLUMES, (0.02, 0.02), momentum, 1.0, per_vertex=2, vtxGen=positions)
    # The reverse filter replaces the smoother, which gives some of these tracks a negative variance of q/p.
    reconstruction.addKalmanTracks(
        job.sequencer, job.geometry, job.field, energyLoss=False, reverseFilteringMomThreshold=1e3
    )
    job.sequencer.addAlgorithm(
        examples.TracksToParameters(level=LEVEL, inputTracks="tracks", outputTrackParameters="perigees")
    )
    job.sequencer.addAlgorithm(
        examples.TruthVertexFinder(
            level=LEVEL, inputTracks="tracks", inputTrackParticleMatching="track_particle_matching",
            outputProtoVertices="pairs",
        )
    )  # fmt: skip
    fitting = examples.VertexFitterAlgorithm(
        level=LEVEL, inputTrackParameters="perigees", inputProtoVertices="pairs", outputVertices="fitted",
        bField=job.field,
    )  # fmt: skip
    writer = examples.CsvVertexWriter(
        level=LEVEL, inputVertices="fitted", outputDir=".", outputStem="vertices"
    )
    # The two tracks of a vertex are consecutive, so an event that has lost a track is skipped.
    results = job.run_events(fitting, [writer], min_track_count=TRACKS_PER_EVENT)
    rows = [
        row for path in Path().glob("event*.csv") for row in csv.DictReader(path.read_text().splitlines())
    ]
    del results["hits"]
    return results | {"positions": [[float(row[name]) for name in "xyz"] for row in rows]}


JOBS = {"telescope": fit_telescope_tracks, "modules": fit_module_tracks, "vertices": fit_vertices}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        output = JOBS[sys.argv[1]]()
    Path(sys.argv[3]).write_text(json.dumps(output))
