import django.core.validators
import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("servers", "0006_system_prompt"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Link",
            fields=[
                (
                    "node",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="link",
                        serialize=False,
                        to="servers.node",
                    ),
                ),
                ("is_dialled", models.BooleanField(default=False)),
                ("url", models.CharField(blank=True, max_length=300)),
                ("key", models.CharField(blank=True, max_length=200)),
                ("token", models.CharField(blank=True, db_index=True, max_length=64)),
                ("token_expires_at", models.DateTimeField(null=True)),
                ("trouble", models.TextField(blank=True)),
            ],
        ),
        migrations.AddField(
            model_name="node",
            name="hourly_price",
            field=models.DecimalField(
                blank=True,
                decimal_places=4,
                help_text="For a rented machine. Its cost is counted from now on.",
                max_digits=9,
                null=True,
                validators=[django.core.validators.MinValueValidator(0)],
                verbose_name="price an hour",
            ),
        ),
        migrations.AddField(
            model_name="node",
            name="idle_minutes",
            field=models.PositiveIntegerField(
                default=30,
                help_text="Only if it has a price. With 0 there is no such alert.",
                validators=[django.core.validators.MaxValueValidator(100000)],
                verbose_name="alert after idle minutes",
            ),
        ),
        migrations.AddField(
            model_name="node",
            name="is_draining",
            field=models.BooleanField(default=False, editable=False),
        ),
        migrations.AddField(
            model_name="node",
            name="removed_at",
            field=models.DateTimeField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="nodestatus",
            name="release",
            field=models.CharField(blank=True, max_length=200),
        ),
        migrations.AddField(
            model_name="run",
            name="restarts",
            field=models.JSONField(default=list),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["node", "state"], name="servers_run_node_id_358332_idx"),
        ),
    ]
