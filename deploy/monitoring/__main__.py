from deploy.monitoring.files import ROOT, generated_files

for path, text in generated_files().items():
    path.write_text(text, encoding="utf-8")
    print(path.relative_to(ROOT))
