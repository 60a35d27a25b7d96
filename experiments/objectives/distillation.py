"""Train a CNN teacher on the labels, then a small MLP student on the teacher's softened predictions."""

import jax
import optax
from example_io import create_checkpoints, load_dataset, run_from_command_line

import tensortree as tt
from tensortree import nn, optim

TEMPERATURE = 2.0


def compute_distillation_loss(apply, batch):
    """`batch.y` holds the teacher's logits, so the teacher runs once for each image."""
    logits, teacher_logits = apply(batch.x), batch.y
    divergence = optax.kl_divergence(
        jax.nn.log_softmax(logits / TEMPERATURE), jax.nn.softmax(teacher_logits / TEMPERATURE)
    )
    return {"loss": TEMPERATURE**2 * divergence, "agreement": logits.argmax(-1) == teacher_logits.argmax(-1)}


def run_example(data_directory, output_directory, steps):
    dataset = load_dataset(data_directory)
    (train_images, train_labels), (test_images, test_labels) = dataset.train, dataset.test

    def train_model(name, model, targets, **loss_options):
        """Return the model's `predict` function, after training on `targets`."""
        optimizer = optim.adam(optim.cosine(5e-3, steps))
        trainer = tt.Trainer(model, optimizer=optimizer, preprocess=dataset.preprocess, **loss_options)
        state, _ = trainer.fit(
            trainer.init(train_images[:1]),
            (train_images, targets),
            batch_size=64,
            steps=steps,
            checkpoint=create_checkpoints(output_directory / name, steps),
        )
        return lambda images: trainer.predict(state, images)

    cnn, mlp = nn.cnn(dataset.classes, channels=[16, 32]), nn.mlp(dataset.classes, [64])
    teacher = train_model("teacher", cnn, train_labels, loss="cross_entropy")
    student = train_model("student", mlp, teacher(train_images), objective=compute_distillation_loss)
    baseline = train_model("baseline", mlp, train_labels, loss="cross_entropy")

    models = {"teacher": teacher, "student": student, "baseline": baseline}
    classes = {name: predict(test_images).argmax(-1) for name, predict in models.items()}
    return {
        name: {
            "accuracy": float((predicted == test_labels).mean()),
            "agreement": float((predicted == classes["teacher"]).mean()),
        }
        for name, predicted in classes.items()
    }


if __name__ == "__main__":
    run_from_command_line(run_example, __doc__, default_steps=3000)
