function paper_job(folder)
% The VI-MGR paper's timed job, for Matlab and Octave: the careful loop of vimgr.py.
% Whatever the members share is computed once, and all products go to BLAS.
job = load(fullfile(folder, 'job.mat'));
started = tic;
angle_found = detect_view(double(job.references), job.angles, double(job.probe));
votes = count_votes(multiscale(job.gallery), job.labels, multiscale(job.probe), job.members);
seconds_taken = toc(started);
save(fullfile(folder, 'answer.mat'), 'votes', 'angle_found', 'seconds_taken', '-v6');
end

function found = detect_view(references, angles, probe)
% Equations 1 to 6. Images are (rows, columns, n) throughout.
geis = cat(3, references, flip(references, 2), probe);
legs = min(max(geis(end - round(0.285 * size(geis, 1)) + 1:end, :, :), 0), 1);
bits = -legs .* log2(max(legs, realmin)) - (1 - legs) .* log2(max(1 - legs, realmin));
known = bits(:, :, 1:end - 1);
vectors = principal_axes(stack(known - mean(known, 3)));
gaps = reshape(stack(known - bits(:, :, end)) * vectors(:, 1:10), size(legs, 1), [], 10);
[~, nearest] = min(sum(sqrt(sum(gaps .^ 2, 1)), 3));
found = angles(mod(nearest - 1, numel(angles)) + 1);
end

function images = multiscale(geis)
% Equations 7 and 8, with a zero border.
[height, width, count] = size(geis);
sigmas = [3 16 21] * height / 240;
padded = 16 * ceil(([height width] + 6 * max(sigmas)) / 16);
bell = @(n, sigma) exp(-min(0:n - 1, n:-1:1) .^ 2 / (2 * sigma ^ 2));
gains = zeros([padded 3]);
for s = 1:3
    kernel = bell(padded(1), sigmas(s))' * bell(padded(2), sigmas(s));
    gains(:, :, s) = real(fft2(kernel / sum(kernel(:))));
end
images = zeros(height, 3 * width, count);
for n = 1:count
    blurred = real(ifft2(fft2(double(geis(:, :, n)), padded(1), padded(2)) .* gains));
    images(:, :, n) = reshape(blurred(1:height, 1:width, :), height, []);
end
end

function votes = count_votes(gallery, labels, probe, members)
% Equations 9 to 17, for a gallery with as many GEIs of each person.
[rows, ~, count] = size(gallery);
people = max(labels);
centre = mean(gallery, 3);
centred = stack(gallery - centre);
vectors = principal_axes(centred);
vectors = vectors(:, 1:max(members(:)));
projected = reshape(centred * vectors, rows, count, []);
tested = reshape((probe - centre) * vectors, rows, 1, []);
centroids = zeros(rows, people, size(vectors, 2));
for c = 1:people
    centroids(:, c, :) = mean(projected(:, labels == c, :), 2);
end
residuals = projected - centroids(:, labels, :);
kept = min(rows, people - 1);
votes = zeros(1, people);
for chosen = members'
    r = reshape(residuals(:, :, chosen), rows, []);
    m = reshape(centroids(:, :, chosen), rows, []);
    within = r * r';
    within = within + 1e-2 * trace(within) / rows * eye(rows);
    [directions, values] = eig(m * m', within, 'chol');
    [~, order] = sort(diag(values), 'descend');
    gaps = reshape(centroids(:, :, chosen) - tested(:, :, chosen), rows, []);
    squares = sum((directions(:, order(1:kept))' * gaps) .^ 2, 1);
    [~, winner] = min(sum(reshape(squares, people, []), 2));
    votes(winner) = votes(winner) + 1;
end
end

function matrix = stack(images)
% Every image's rows, one image below another.
matrix = reshape(permute(images, [1 3 2]), [], size(images, 2));
end

function vectors = principal_axes(matrix)
% Equations 3 and 9, strongest first.
[vectors, values] = eig(matrix' * matrix);
[~, order] = sort(diag(values), 'descend');
vectors = vectors(:, order);
end
