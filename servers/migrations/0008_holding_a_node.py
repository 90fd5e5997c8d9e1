from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("servers", "0007_links_and_prices"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="holds_node",
            field=models.BooleanField(default=False),
        ),
    ]
